"""Several games in one run, the bandit, and sizing the model from scratch."""

import json
import random
import shutil
from statistics import fmean

import pytest
import torch
from conftest import QUICK, ROOT, resolve, settings

from nanomage import eval as evaluation
from nanomage import population, train
from nanomage.envs import Luck, advance
from nanomage.runner import loading

BANDIT = loading.by_name("bandit")


@pytest.mark.parametrize(
    "env, parts",
    [
        ("poker", ["poker"]),
        ("/home/c++/my+game.py", ["/home/c++/my+game.py"]),
        ("poker+/c++/a.py+held-out:probe", ["poker", "/c++/a.py", "held-out:probe"]),
        ("a.py+openspiel:catch(rows=4)+b.py", ["a.py", "openspiel:catch(rows=4)", "b.py"]),
    ],
)
def test_a_plus_joins_games_and_may_be_in_a_path(env, parts):
    assert loading.parts(env) == parts


def test_each_game_has_its_rules_its_baselines_and_an_even_share(call, refused, tmp_path):
    shutil.copy(ROOT / "examples/rps.py", tmp_path)
    env = "poker+bandit+rps.py+held-out:probe"
    call(train, *QUICK, "--env", env, "--groups", 24, "--steps", 1, "--eval-tasks", 24)
    run = tmp_path / "runs/poker+bandit+rps+probe-1"
    stats = torch.load(run / "state.pt")["stats"]
    assert {name.partition("/")[0] for name in stats} == {"poker", "bandit", "rps"} and len(stats) > 8

    args = settings(env=env)
    pool = population.training_pool(loading.load(args), args.tasks)
    assert sum(member.weight for member in pool if member.name.startswith("poker/")) == pytest.approx(1 / 3)

    report = json.loads(call(evaluation, "--run", run, "--json", "--transcripts", "t.jsonl"))
    assert list(report["held_out"]["by_opponent"]) == ["probe/left", "probe/middle", "probe/right"]
    assert report["held_out"]["yardsticks"]["optimal"] == pytest.approx(3) and report["held_out"]["exact"]
    for meta in map(json.loads, (tmp_path / "t.jsonl").read_text().splitlines()):
        game = meta["opponent"].partition("/")[0]
        rules = loading.by_name(str(tmp_path / "rps.py") if game == "rps" else game).RULES
        assert all(turn["prompt"].startswith(rules) for turn in meta["turns"])
    assert json.loads(call(evaluation, "--run", run, "--env", "poker", "--json"))["exact"]

    assert "cannot change --env" in refused(train, "--resume", run, "--env", env.replace("held-out:", ""))
    (tmp_path / "rps.py").write_text((tmp_path / "rps.py").read_text() + "\n# edited")
    assert "changed" in refused(train, "--resume", run, "--steps", 2)


@pytest.mark.parametrize(
    "flags, named",
    [
        ("--env poker+poker", "two games"),
        ("--env held-out:poker", "every game"),
        ("--env poker+bandt", "bandt"),
        ("--env poker+bandit --opponents maniac", "GAME/OPPONENT"),
        ("--env poker+bandit --opponents poker/self", "scripted"),
        ("--env poker+bandit --switch-at 2", "deals"),
        ("--model tiny-2x30", "width"),
    ],
)
def test_a_refusal_is_one_line(refused, flags, named):
    assert named in refused(train, *flags.split())


def test_a_mix_holds_out_deals_only_if_one_of_its_games_does():
    assert loading.by_name("poker+minesweeper").holds_out_deals and not loading.by_name("poker+probe").holds_out_deals
    assert not loading.by_name(loading.adopt(loading.by_name("poker+probe"))).holds_out_deals


def test_the_bandits_optimum_and_thompson_sampling_are_as_published():
    assert BANDIT.yardsticks([None], [1], [0], 10, False)["optimal_sum"] == pytest.approx(6.66, abs=5e-4)
    assert BANDIT.yardsticks([None], [1], [0], 2, False)["optimal"] == pytest.approx(7 / 12)
    rng, totals = random.Random(0), []
    for deal in range(1500):
        counts, luck = {arm: [1, 1] for arm in "ABCDE"}, Luck(-deal - 1 - 10**6)
        for _ in range(10):
            next(episode := BANDIT.play(None, 0, deal, luck))
            arm = max(counts, key=lambda arm: rng.betavariate(*counts[arm]))
            counts[arm][advance(episode, arm).reward == 0] += 1
        totals.append(sum(wins - 1 for wins, _ in counts.values()))
    assert fmean(totals) == pytest.approx(5.7, abs=0.2)


def test_a_table_of_ten_episodes_is_narrow_and_gives_the_total(call):
    flags = ["--model", "tiny", "--env", "bandit", "--tasks", 20]
    printed, report = call(evaluation, *flags), json.loads(call(evaluation, *flags, "--json"))
    assert report["total"] == pytest.approx(sum(report["reward_by_episode"]))
    assert f"{report['total']:+.3f}" in printed and max(map(len, printed.splitlines())) < 140


def test_a_sized_model_keeps_the_tiny_recipe_when_training_goes_on_from_it(call, tmp_path):
    call(train, *QUICK, "--model", "tiny-3x96", "--steps", 1, "--out", "run")
    saved = json.loads((tmp_path / "run/model/config.json").read_text())
    assert (saved["num_hidden_layers"], saved["hidden_size"]) == (3, 96)
    assert resolve({"model": str(tmp_path / "run/model")}).update == settings().update
