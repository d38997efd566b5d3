"""A user's game file: it trains with no edit to the project, and a fault is reported at its line."""

import json
import re

import pytest
from conftest import QUICK, ROOT

import eval as evaluation
import own_game
import train

GAME = """\
import random
from envs import Ask, End
RULES = "Guess."
OPPONENTS = {"low": [3, 1], "high": [1, 3]}
def play(opponent, seat, deal, luck):
    side = luck.pick(opponent)
    guess = yield Ask(" you say", ["low", "high"])
    won = guess == ["low", "high"][side]
    return End(".", won, won)
"""


def test_the_example_learns_to_adapt(call, tmp_path, monkeypatch):
    call(train, "--env", ROOT / "examples/rps.py", "--model", "tiny", "--device", "cpu")
    report = json.loads((tmp_path / "runs/rps-1/eval.json").read_text())
    # With no memory the first round is a blind guess, and the others win at most 0.7 each.
    assert report["reward_by_episode_ci"][-1][0] > 1.4


@pytest.mark.parametrize("chance", ["luck.pick(opponent)", "luck.random.randrange(2)", "luck.below(10**12) % 2"])
def test_a_small_game_as_notepad_saves_it(call, tmp_path, monkeypatch, chance):
    text = GAME.replace("luck.pick(opponent)", chance).replace("\n", "\r\n")
    (tmp_path / "my game.py").write_bytes(text.encode("utf-8-sig"))
    call(train, *QUICK, "--env", "my game.py", "--steps", 1, "--out", "run")
    monkeypatch.chdir("run")
    call(train, "--resume", ".", "--steps", 2)
    assert json.loads(call(evaluation, "--run", ".", "--json"))["exact"] == ("pick" in chance)


@pytest.mark.parametrize(
    "old, new, line, cause",
    [
        ('"Guess."', '"Guess.', 3, "SyntaxError"),
        ("import random", "import nowhere", 1, "nowhere"),
        ("[side]", "[side + 1]", 8, "IndexError"),
        ("luck.pick(opponent)", "luck.pick([])", 6, "IndexError"),
        ("luck.pick(opponent)", "random.randrange(2)", 9, "same seed"),
        ('" you say"', "str(random.random())", 7, "same seed"),
        ("    guess =", "    while True: guess =", 7, "not ended"),
        ("    won =", "    while True:\n        won =", "[89]", "took over"),
        ('".", won', '".", float("nan")', 9, "finite"),
        ('".", won', '".", "1"', 9, "finite"),
        ('End(".", won, won)', "won", 9, "must return End"),
        ('Ask(" you say", ["low", "high"])', '"go"', 7, "must yield Ask"),
        ('say", ["low", "high"]', 'say", "low"', 7, "actions"),
        ('say", ["low", "high"]', 'say", []', 7, "actions"),
        ('say", ["low", "high"]', 'say", ["low"], [1]', 7, "unhashable"),
        ("yield ", "", 9, "generator"),
        ("RULES", "RULE", None, "RULES"),
        ("OPPONENTS", "POOL", None, "OPPONENTS"),
        ("import random", "DEFAULTS = {'step': 3}", None, "step"),
        ("import random", "HELD_OUT = ('mid',)", None, "mid"),
    ],
)
def test_a_fault_is_reported_at_its_line(refused, tmp_path, monkeypatch, old, new, line, cause):
    monkeypatch.setattr(own_game, "MOST_SECONDS", 0.5)
    (tmp_path / "game.py").write_text(GAME.replace(old, new))
    error = refused(train, "--env", "game.py")
    assert cause in error and re.search(f"game.py, line {line}:" if line else "game.py[: ]", error)
    assert not (tmp_path / "runs").exists()
