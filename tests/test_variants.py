"""Baselines, pools, switching, forms, the reflection test and the probing game."""

import json
import random
from collections import Counter
from itertools import product

import pytest
from conftest import POKER, QUICK, poker_step, settings, tiny_agent
from test_eval import exact_report, trial
from test_rollout import scripted

from nanomage import advantage, envs, population, train
from nanomage import eval as evaluation
from nanomage.analysis import swaps
from nanomage.config import as_played
from nanomage.engine.generate import Reply
from nanomage.games import poker, probe


def groups(**given):
    args = settings(**given)
    return population.draw_groups(POKER, args.tasks, args.play, random.Random(0))


def played(policy=None, **given):
    agent, _, args = tiny_agent(**given)
    metas = [meta for group in poker_step(agent.prompter, args, policy or scripted()) for meta in group]
    return metas, agent.prompter.chat, args


@pytest.mark.parametrize("env", ["poker", "tictactoe"])
@pytest.mark.parametrize("preset", ["grpo", "gigpo", "lamer"])
def test_a_baseline_trains_on_as_many_episodes(env, preset):
    mage, other = (as_played(settings(env=env, preset=name, group_size=5)) for name in ("mage", preset))
    assert mage.credit.returns == "differential" and (mage.play.episodes, mage.tasks.group_size) == (3, 5)
    assert (
        other.tasks.groups * other.tasks.group_size * other.play.episodes * other.run.steps
        == mage.tasks.groups * 15 * mage.run.steps
    )
    assert other.play.episodes == (3 if preset == "lamer" else 1)


@pytest.mark.parametrize("given, tries", [({"episodes": 5}, 5), ({"eval_episodes": 5}, 5), ({"episodes": 1}, 1)])
def test_the_budgets_stay_equal_under_other_lengths(given, tries):
    mage, grpo = (as_played(settings(preset=name, **given)) for name in ("mage", "grpo"))
    assert (grpo.play.episodes, grpo.tasks.group_size, grpo.test.eval_episodes) == (
        1,
        mage.tasks.group_size * mage.play.episodes,
        tries,
    )


def test_a_resumed_baseline_stays_what_it_was(call, refused):
    flags = [*QUICK, "--preset", "grpo", "--episodes", 2]
    call(train, *flags, "--steps", 0, "--out", "grpo")
    call(train, *flags, "--steps", 1, "--resume", "grpo")
    call(train, "--preset", "grpo", "--steps", 2, "--resume", "grpo")
    assert "cannot change" in refused(train, "--episodes", 4, "--resume", "grpo")
    call(train, *QUICK, "--preset", "react", "--out", "react")
    assert "--steps 1 contradicts --preset react" in refused(train, "--resume", "react", "--steps", 1)


def test_the_mage_preset_is_the_default_in_poker():
    assert settings(preset="mage") == settings().but(preset="mage")


@pytest.mark.parametrize("preset, steps", [("grpo", 1), ("react", 0), ("reflexion", 0)])
def test_a_baseline_is_measured_on_three_tries(call, tmp_path, preset, steps):
    call(train, *QUICK, "--preset", preset, "--steps", steps, "--out", "run")
    call(train, *QUICK, "--preset", preset, "--resume", "run")
    report = json.loads(call(evaluation, "--run", "run", "--json", "--transcripts", "t.jsonl"))
    turns = json.loads((tmp_path / "t.jsonl").read_text().splitlines()[0])["turns"]
    assert len(report["pass_at"]) == 3 and ("I repeat" in turns[-1]["prompt"]) == (preset == "reflexion")


@pytest.mark.parametrize(
    "one, other",
    [
        ("--preset grpo", "--memory both"),
        ("--join self", "--pool fixed"),
        ("--switch-at 4 --episodes 5", "--eval-episodes 3"),
        ("--preset gigpo", "--estimator grpo"),
        ("--preset react", "--steps 10"),
        ("--preset reflexion", "--memory none"),
        ("--preset lamer", "--returns differential"),
        ("--mixed-groups", "--norm agent"),
        ("--mixed-groups", "--pool fixed"),
        ("--pool skewed", "--weights 1 1 1 1 1 1 1 2"),
        ("--stakes 1 2 3", "--pop-size 2"),
        ("--switch-at 4", "--episodes 3"),
        ("--switch-at 2", "--pop-size 1"),
        ("--switch-at 2", "--join self"),
        ("--switch-at 2", "--pool fixed"),
        ("--form", "--style think"),
        ("--form", "--memory history"),
        ("--form", "--env tictactoe"),
        ("--thinking", "--style choose"),
        ("--returns single", "--gamma-traj 0.5"),
        ("--learners 2", "--shard"),
        ("--learners 1", "--select-every 5"),
    ],
)
def test_a_contradiction_names_both_flags(refused, one, other):
    line = refused(train, *one.split(), *other.split())
    assert one.split()[0] in line and other.split()[0] in line and "contradicts" in line


def test_pools():
    def drawn(**given):
        return Counter(group[0].member.name for group in groups(**given))

    assert set(drawn().values()) == {12} and drawn(pool="fixed") == {"conservative": 96}
    assert drawn(pool="skewed")["trapper"] == pytest.approx(96 / sum(k**-2 for k in range(1, 9)), abs=4)
    assert len(exact_report(scripted(), pool="fixed")["by_opponent"]) == 8


def test_mixed_groups_share_all_but_the_opponent():
    assert all(len(set(group)) == 1 for group in groups())
    mixed = groups(mixed_groups=True)
    assert all(len({(task.seat, task.deal) for task in group}) == 1 for group in mixed)
    assert sum(len({task.member.name for task in group}) for group in mixed) > 3 * len(mixed)


def test_stakes_change_returns_and_not_reports():
    (plain, _, args), (high, _, _) = played(groups=16), played(groups=16, stakes=(100,))
    for a, b in zip(plain, high, strict=True):
        factor = 100 if a.task.member.name == "conservative" else 1
        assert a.rewards == b.rewards
        assert advantage.turn_returns(b, args.credit, 1) == pytest.approx(
            [factor * g for g in advantage.turn_returns(a, args.credit, 1)]
        )


def test_a_group_shares_its_fresh_deals():
    metas, chat, _ = played(deal="fresh", groups=12)
    cards = [tuple(chat.decode(log).split()[0] for log in meta.logs) for meta in metas]
    assert all(len(set(cards[i : i + 4])) == 1 for i in range(0, 48, 4)) and max(len(set(own)) for own in cards) > 1


def test_an_opponent_switches_unannounced():
    given = dict(opponents=("folder", "station"), seat="first", episodes=4, switch_at=3)
    report = exact_report(scripted(), **given)
    assert report["by_opponent"]["folder"]["reward_by_episode"] == [1, 1, 0, 0] and not report["yardsticks"]
    assert report["by_opponent"]["station"]["reward_by_episode"] == [0, 0, 1, 1]
    switched, steady = (
        next(meta for meta in played(**given | change)[0] if meta.task[:3:2] == groups(**given)[0][0][:3:2])
        for change in ({}, {"switch_at": 0})
    )
    assert switched.rewards[2] != steady.rewards[2]
    assert [turn.prompt for turn in switched.turns[:5]] == [turn.prompt for turn in steady.turns[:5]]


def test_the_form_has_a_true_line_for_every_hand_and_offers_all_lines_always():
    for pick in (0, -1):
        metas, chat, _ = played(form=True, group_size=2, policy=scripted(pick=pick))
        for meta in metas:
            log, turn = chat.decode(meta.logs[0]), next(turn for turn in meta.turns if turn.kind == "reflection")
            assert f"he {log.partition(' he ')[2].partition('.')[0]}." in poker.FORM
            assert len(turn.choices) == len(poker.FORM) and turn.quotes == (poker.FORM[pick] in log)


def honest_player(chat):
    """Writes down the true line, and bets unless a note shows a card that beats its own."""

    def reply(request):
        *notes, now = chat.decode(request.prompt).split("\n1.")[1].split("\n")
        if len(request.choices) > 2:
            return Reply(max((ids for ids in request.choices if chat.decode(ids) in now), key=len))
        mine = next(i for i, card in enumerate(poker.CARDS) if f" {card}:" in now)
        return Reply(request.choices[not any(card in note for note in notes for card in poker.CARDS[mine + 1 :])])

    return lambda requests: [reply(request) for request in requests]


def test_blanking_and_swapping_take_away_what_true_reflections_give():
    own = trial(None, form=True, episodes=2)
    own.policy = honest_player(own.prompter.chat)
    report, results = evaluation.measure(own)
    tests = {name: evaluation.measure(other)[0] for name, other in swaps.trials(own, results).items()}
    first, last = report["reward_by_episode"]
    assert report["true_reflections"] == 1 and last > 0.3 and tests["swapped"]["exact"]
    assert tests["blanked"]["reward_by_episode"] == [first, first] and tests["swapped"]["reward_by_episode"][1] < first


def test_a_swapped_reflection_comes_from_another_opponent_and_another_deal():
    own = trial(scripted(), episodes=2, pop_size=3)
    results = evaluation.measure(own)[1]
    for i, (meta, _) in enumerate(results):
        meta.lessons = [(i,)]
    swapped = evaluation.measure(swaps.trials(own, results)["swapped"])[1]
    assert len(swapped) == len(results) * 2 * 5
    for meta, _ in swapped:
        mine, donor = meta.task, results[meta.lessons[0][0]][0].task
        assert mine.member != donor.member and mine.deal != donor.deal and mine.seat == donor.seat
        assert meta.lessons[0][0] in meta.turns[-1].prompt


@pytest.mark.parametrize("weights", [(1, 1, 1), (5, 3, 2), (18, 1, 1)])
def test_the_probing_games_optima_against_every_plan(weights):
    """A plan says what to do in each episode while the prize is not found."""

    def rewards(plan, door):
        found = False
        for action in plan:
            episode = probe.play(door, 0, 0, None)
            next(episode)
            end = envs.advance(episode, door if found else action)
            found |= end.success
            yield end.reward

    means = [
        [sum(w * r for w, r in zip(weights, column, strict=True)) / sum(weights) for column in zip(*rows, strict=True)]
        for plan in product(("pass", *probe.DOORS), repeat=3)
        for rows in [[list(rewards(plan, door)) for door in probe.DOORS]]
    ]
    best = {"memoryless": max(m[0] for m in means), "optimal": max(m[2] for m in means)}
    best["optimal_sum"] = max(map(sum, means))
    assert probe.yardsticks(list(probe.DOORS), list(weights), [0], 3, False) == pytest.approx(best)
    if len(set(weights)) == 1:
        assert not [m for m in means if m[2] > 2.99 and sum(m) > 2.99]


def test_each_objective_wins_its_own_measure_in_the_probing_game(call, tmp_path):
    rewards = {}
    for preset in ("mage", "lamer"):
        call(train, "--env", "probe", "--model", "tiny", "--preset", preset, "--out", preset, "--device", "cpu")
        rewards[preset] = json.loads((tmp_path / preset / "eval.json").read_text())["reward_by_episode"]
    assert rewards["mage"][-1] > rewards["lamer"][-1]
    assert sum(rewards["lamer"]) > sum(rewards["mage"])
