"""An agent to look at and to question, from Python. docs/python.md has examples."""

from .curve import train_live as train_live
from .player import Player as Player
