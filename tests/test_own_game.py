"""A user's game file: it trains with no edit to the project, and a fault is reported at its line."""

import json
import re

import pytest
from conftest import QUICK, ROOT, resolve

from nanomage import eval as evaluation
from nanomage import train
from nanomage.runner import guard

GAME = """\
import random
from nanomage.envs import Ask, End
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
        ("yield ", "", 5, "generator"),
        ("RULES", "RULE", None, "RULES"),
        ("OPPONENTS", "POOL", None, "OPPONENTS"),
        ("import random", "DEFAULTS = {'step': 3}", None, "step"),
        ("import random", "DEFAULTS = {'memory': 'histroy'}", None, "memory"),
        ("import random", "WEIGHTS = {'lo': 2}", None, "'lo'"),
        ("[3, 1]", "lambda: 1", None, "plain data"),
        ("import random", "deals = lambda _, split: [1]", 1, "range or a tuple"),
        ("import random", "deals = lambda _, split: (1, 2)", 1, "train and to test"),
        ("import random", "from_data = lambda path: path.name", 1, "AttributeError"),
        ("import random", "HELD_OUT = ('mid',)", None, "mid"),
    ],
)
def test_a_fault_is_reported_at_its_line(refused, tmp_path, monkeypatch, old, new, line, cause):
    monkeypatch.setattr(guard, "MOST_SECONDS", 0.5)
    (tmp_path / "game.py").write_text(GAME.replace(old, new))
    error = refused(train, "--env", "game.py")
    assert cause in error and re.search(f"game.py, line {line}:" if line else "game.py[:, ]", error)
    assert not (tmp_path / "runs").exists()


def test_the_think_style_needs_a_game_that_takes_an_invalid_move(refused, tmp_path):
    (tmp_path / "game.py").write_text(GAME.replace("won = guess ==", "won = guess.lower() =="))
    assert resolve({"env": "game.py"})
    assert re.search("line 8: .*sent None", refused(train, "--env", "game.py", "--style", "think"))


def test_a_moved_game_resumes_and_what_it_trained_on_is_not_held_out(call, tmp_path):
    (tmp_path / "a.py").write_text(GAME + "HELD_OUT = ('high',)")
    call(train, *QUICK, "--env", "a.py", "--opponents", "high", "--steps", 1, "--out", "run")
    (tmp_path / "a.py").rename(tmp_path / "b.py")
    report = json.loads(call(evaluation, "--run", "run", "--env", "b.py", "--json"))
    assert list(report["by_opponent"]) == ["high"] and "held_out" not in report
    assert "At step 2" in call(train, "--resume", "run", "--env", "b.py", "--steps", 2)


@pytest.mark.parametrize("side, played", [("luck.pick(opponent)", 50), ("deal", 2)])
def test_a_held_out_deal_is_played_again_only_if_it_can_go_another_way(call, tmp_path, side, played):
    more = "WEIGHTS = {'low': 9}\ndeals = lambda _, split: {'train': (0,), 'test': (1,), 'all': (0, 1)}[split]"
    (tmp_path / "game.py").write_text(GAME.replace("luck.pick(opponent)", side) + more)
    call(evaluation, "--model", "tiny", "--env", "game.py", "--tasks", 50, "--transcripts", "t.jsonl")
    metas = [json.loads(line) for line in (tmp_path / "t.jsonl").read_text().splitlines()]
    assert len(metas) == played and {meta["deal"] for meta in metas} == {1}
    assert sum(meta["weight"] for meta in metas if meta["opponent"] == "low") == pytest.approx(0.9)
