"""MAGE, meta-RL for language agents. docs/python.md shows the calls."""

import sys
from importlib.util import find_spec

from . import envs

__version__ = "0.4.0"

# A game begins `from envs import Ask`. That is ours, unless the user has an `envs` too; then see runner/loading.py.
if "envs" not in sys.modules and getattr(find_spec("envs"), "origin", envs.__file__) == envs.__file__:
    sys.modules["envs"] = envs
