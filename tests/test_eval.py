"""eval.py: exact figures, intervals, and what it prints."""

import json
import random

import pytest
from conftest import QUICK, tiny_agent
from test_rollout import scripted

from nanomage import eval as evaluation
from nanomage import population, train
from nanomage.analysis import summary
from nanomage.analysis.intervals import estimate
from nanomage.analysis.trial import Trial
from nanomage.errors import printable
from nanomage.runner import loading


def trial(policy, **given):
    agent, _, args = tiny_agent(**given)
    game = loading.by_name(args.game.env)
    return Trial(game, population.named_pool(game, args.tasks), agent.prompter, policy, args)


def exact_report(policy, **given):
    report = evaluation.measure(trial(policy, **given))[0]
    assert report["exact"]
    return report


@pytest.mark.parametrize(
    "given, chips", [({}, 0.0833), (dict(pop_size=3, weights=(0.3, 0.3, 0.4)), -0.1167), (dict(deal="fresh"), 0.0833)]
)
def test_always_betting(given, chips):
    report = exact_report(scripted(), episodes=2, **given)
    assert report["reward_by_episode"] == pytest.approx([chips] * 2, abs=5e-5)
    assert report["by_opponent"]["conservative"]["pass_at"][0] == pytest.approx(2 / 3)
    low, high = report["yardsticks"]["memoryless"], report["yardsticks"]["optimal"]
    assert report["headroom"] == pytest.approx((chips - low) / (high - low), abs=1e-3)


def test_an_opponents_luck_is_enumerated():
    """The agent bets first, and is called one time in four: 3/4 of a chip, and a loss in 1/8 of hands."""
    report = exact_report(scripted(), opponents=("0,0,0/.25,.25,.25",), seat="first")
    assert report["meta_episodes"] == 6 * 2**3
    assert report["reward_by_episode"] == pytest.approx([0.75] * 3)
    assert report["pass_at"] == pytest.approx([1 - 0.25**k / 2 for k in (1, 2, 3)])


def test_sampling_agrees_with_enumeration_and_its_intervals_cover():
    both, covered = trial(scripted(), opponents=("nash", "bluffer"), deal="fresh", episodes=2, eval_tasks=60), 0
    truth = summary.figures(evaluation.enumerated(both), True, 2)
    for seed in range(100):
        got = summary.figures(evaluation.sampled(both, seed), False, 2)
        for name in ("reward_by_episode", "pass_at"):
            low, high = got[f"{name}_ci"][1]
            covered += low <= truth[name][1] <= high
    assert 182 <= covered < 200


def test_intervals_against_scipy():
    from scipy import stats

    for n in (2, 3, 6, 10, 200):
        values = [random.Random(n + i).gauss(0, 1) for i in range(n)]
        expected = stats.ttest_1samp(values, 0).confidence_interval()
        assert estimate([(x, 1) for x in values], False)[1] == pytest.approx(expected, abs=0.01)
        wilson = stats.binomtest(n // 3, n).proportion_ci(method="wilson")
        assert estimate([(i < n // 3, 1) for i in range(n)], False, True)[1] == pytest.approx(wilson)


def test_json_is_one_object_and_two_checkpoints_get_the_same_tasks(call, tmp_path):
    tasks = []
    for seed in (1, 2):
        call(train, *QUICK, "--steps", seed, "--seed", seed, "--out", seed)
        flags = ["--temperature", 1, "--tasks", 40, "--episodes", 4, "--transcripts", "t.jsonl", "--json"]
        report = json.loads(call(evaluation, "--run", seed, *flags))
        played = [json.loads(line) for line in (tmp_path / "t.jsonl").read_text().splitlines()]
        (tmp_path / "t.jsonl").unlink()
        tasks.append([(meta["opponent"], meta["seat"], meta["deal"]) for meta in played])
        assert report["reward_by_episode"][3] == pytest.approx(sum(meta["rewards"][3] for meta in played) / 40)
        assert report == json.loads((tmp_path / f"{seed}/eval.json").read_text())
        assert not report["exact"] and not report["by_opponent"].keys() & report["held_out"]["by_opponent"].keys()
    assert tasks[0] == tasks[1]


def test_a_saved_run_measures_as_it_did_in_training(call, tmp_path):
    call(train, *QUICK, "--steps", 5, "--memory", "history", "--pop-size", 3, "--out", "run")
    trained = json.loads((tmp_path / "run/eval.json").read_text())
    assert json.loads(call(evaluation, "--run", "run", "--json")) == trained


def test_many_episodes_fall_back_to_sampling(call):
    report = json.loads(
        call(
            evaluation, "--model", "tiny", "--opponents", ".5,.5,.5/.5,.5,.5", "--episodes", 12, "--tasks", 8, "--json"
        )
    )
    assert not report["exact"] and len(report["pass_at"]) == 12 and "held_out" not in report


def test_the_table_with_fewer_tasks_than_opponents(call):
    printed = call(evaluation, "--model", "tiny", "--temperature", 1, "--tasks", 1, "--seat", "second")
    assert all(word in printed for word in ("trapper", "second seat", "held out", "memoryless", "headroom"))
    assert "first seat" not in printed


@pytest.mark.parametrize(
    "flags, named", [("", "--run"), ("--model tiny --tasks 0", "--tasks"), ("--run .", "not a run")]
)
def test_bad_flags(refused, flags, named):
    assert named in refused(evaluation, *flags.split())


def test_a_terminal_escape_stays_text(refused):
    assert printable("\x1b[2J<script>é\x9b") == r"\x1b[2J<script>é\x9b"
    assert "\x1b" not in refused(train, "--env", "\x1b[2J")


def test_the_examples_are_drawn_by_their_chance(call):
    """Exact evaluation lists first the branch in which he checks or folds, which here he almost never does."""
    flags = ["--model", "tiny", "--opponents", ".99,.99,.99/.99,.99,.99", "--episodes", 1, "--seat", "second"]
    report = json.loads(call(evaluation, *flags, "--json"))
    assert report["exact"] and all("he bets" in example["logs"][0] for example in report["examples"])
