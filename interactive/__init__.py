"""An agent to look at and to question, from Python. docs/python.md has examples."""

from .player import Player as Player
