"""Where each setting comes from."""

import json
import re

import pytest
from conftest import QUICK, resolve, settings, small_shop

from nanomage import eval as evaluation
from nanomage import train
from nanomage.config import Settings
from nanomage.errors import UserError
from nanomage.runner import cli

COIN = """\
from nanomage.envs import Ask, End
RULES = "Call it."
OPPONENTS = {"bent": (9, 1)}
def play(opponent, seat, deal, luck):
    won = (yield Ask(" you call", ("heads", "tails"))) == ("heads", "tails")[luck.pick(opponent)]
    return End(".", won, won)
"""


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"model": "tiny", "deal": "fresh"},
        {"model": "tiny", "memory": "reflections", "steps": 40},
        {"memory": "reflections"},
        {"style": "think", "thinking": True},
        {"learners": 3},
        {"mixed_groups": True},
        {"norm": "none", "returns": "single"},
        {"pool": "skewed", "preset": "paper"},
        {"opponents": ("maniac", "folder"), "weights": (1, 2), "join": ("self",)},
        *({"preset": name} for name in ("paper", "mage", "react", "reflexion", "grpo", "lamer")),
        {"env": "sokoban", "preset": "paper"},
        {"env": "webshop"},
    ],
)
def test_typing_a_value_that_a_run_has_anyway_changes_nothing(tmp_path, given):
    given = given | ({"data": small_shop(tmp_path)} if given.get("env") == "webshop" else {})
    args = resolve(given)
    every = {name: value for name in cli.names(Settings) if (value := args.flat()[name]) is not None}
    for name, value in every.items():
        assert resolve(given | {name: value}) == args, name
    assert resolve(every) == args


def test_a_games_defaults_bring_what_the_same_flags_would_and_win_over_the_models(tmp_path):
    (file := tmp_path / "g.py").write_text(COIN + "DEFAULTS = {'style': 'think', 'steps': 10, 'lr': 3e-4}")
    args = settings(env=str(file))
    assert (args.update.reflection_weight, args.tasks.groups) == (1, 8)
    assert (args.run.steps, args.update.decay_steps, args.update.lr, args.hardware.token_budget) == (
        10,
        10,
        3e-4,
        16384,
    )


def test_a_tiny_runs_model_gets_the_tiny_models_settings(call):
    call(train, *QUICK, "--steps", 0, "--episodes", 1, "--out", "run")
    assert resolve({"model": "run/model"}).but(model="tiny") == resolve({"model": "tiny"})


def test_schedules_span_the_first_steps_and_are_kept_on_resuming(call, tmp_path):
    assert settings(steps=40).update.decay_steps == 40
    assert settings(steps=40, decay_steps=7).update.decay_steps == 7
    call(train, *QUICK, "--steps", 2, "--memory", "none", "--out", "run")
    call(train, "--resume", "run", "--steps", 3)
    assert json.loads((tmp_path / "run/config.json").read_text())["decay_steps"] == 2


def test_show_settings_names_each_layer_and_trains_nothing(call, tmp_path):
    printed = call(train, "--model", "tiny", "--env", "tictactoe", "--preset", "lamer", "--seed", 3, "--show-settings")
    for line in ["--clip 0.3 dataclass", "--lr 0.002 recipe", "--gamma-traj 0.6 preset", "--seed 3 command line"]:
        assert line.split() in map(str.split, printed.splitlines())
    assert len(printed.splitlines()) == len(cli.names(Settings)) and not list(tmp_path.iterdir())


def test_a_run_begins_with_its_device_and_its_unusual_settings(call):
    opening = call(train, *QUICK, "--steps", 0, "--episodes", 1).partition("At step")[0]
    assert "device cpu" in opening and "dtype fp32" in opening and "--clip" not in opening
    assert re.search("--lr +0.001 +recipe", opening) and re.search("--groups +6 +command line", opening)


@pytest.mark.parametrize("script", [train, evaluation])
def test_help_shows_no_default(call, script):
    printed = call(script, "--help")
    assert "--episodes" in printed and "(default" not in printed


def test_help_opens_with_the_common_flags_and_has_the_rest_under_headings(call):
    common, *rest = re.split(r"\w* options", call(train, "--help"))[1:]
    flags = [re.findall(r"^\W{1,2}--(\w[\w-]+)", part, re.MULTILINE) for part in (common, "".join(rest))]
    assert {"env", "pop-size", "steps"} < set(flags[0]) and len(flags[0]) <= 14 and len(rest) > 5
    assert sorted(flags[0] + flags[1]) == sorted(cli.flag(name)[2:] for name in ["show_settings", *cli.names(Settings)])


def test_values_as_shells_and_numpy_give_them(call, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    source = COIN.replace("(9, 1)}", "np.array([9, 1]), 'far': np.array([1, 9])}").replace(
        "won, won", "np.bool_(won), won"
    )
    more = "DEFAULTS = {'groups': np.int64(2), 'lr': np.float32(0.5), 'betas': np.array([0.5, 0.9])}\n"
    more += "HELD_OUT, DEALS, WEIGHTS, UNIT = ('far',), np.int64(2), {'bent': np.int64(2)}, '\\x1b[2J'"
    (tmp_path / "g.py").write_text("import numpy as np\n" + source + more)
    printed = call(train, "--model", "tiny", "--env=~/g.py", "--out=~/run", "--steps", "1e0", "--episodes", "2.0\r")
    saved = json.loads((tmp_path / "run/config.json").read_text())
    assert [saved[name] for name in ("groups", "lr", "betas", "steps", "episodes")] == [2, 0.5, [0.5, 0.9], 1, 2]
    assert "\x1b" not in printed and "far" in call(evaluation, "--run=~/run")


@pytest.mark.parametrize(
    "given", [{"betas": (0.9,)}, {"weights": ("a",)}, {"steps": True}, {"opponents": "maniac"}, {"memory": ["both"]}]
)
def test_a_value_of_the_wrong_type_or_length_is_named(given):
    with pytest.raises(UserError, match=f"{next(iter(given))} .*must be"):
        resolve(given)
