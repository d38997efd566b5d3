"""A population of learners: what they share, how they are selected, and who is exported."""

import json

import pytest
import torch
from conftest import POKER, QUICK, resolve, settings, tiny_learner
from test_runs import lines

from nanomage import eval as evaluation
from nanomage import population, train
from nanomage.config import Run
from nanomage.options import learners
from nanomage.runner import loading, metrics, opponents


def team(**given):
    return learners.Team(tiny_learner(groups=6, memory="history", **given), POKER, evaluation.validate)


def each(team, step):
    return learners.for_each(metrics.measured(train.train_step))(team, POKER, step)


def same(a, b):
    a, b = (learner.state()["weights"] for learner in (a, b))
    return all(torch.equal(a[name], b[name]) for name in a)


def test_adapters_share_one_base_and_nothing_else():
    a, b = (both := team(learners=2, lora=2)).learners
    for p, q in zip(a.agent.model.parameters(), b.agent.model.parameters(), strict=True):
        assert (p.data_ptr() == q.data_ptr()) == (not p.requires_grad)
    each(both, 0)
    assert not same(a, b) and a.stats != b.stats and a.settings.terms.explore != b.settings.terms.explore
    assert resolve({"learners": 2}).update.lora == 16 and settings(learners=2).update.lora == 0
    assert resolve({"learners": 2, "lora": 0}).update.lr == settings(model=Run.model).update.lr


def test_without_selection_the_first_trains_as_it_would_alone():
    alone, three = tiny_learner(groups=6, memory="history"), team(learners=3, select_every=1, select_share=0)
    for step in range(3):
        train.train_step(alone, POKER, step)
        assert each(three, step)[0]["parents"] == [0, 1, 2]
    assert same(alone, three.learners[0])


def test_the_worst_become_perturbed_copies_of_the_best():
    four = team(learners=4, select_share=0.5)
    each(four, 0)
    four.scored = 1, [0.2, 0.0, 0.3, 0.1]
    assert four.select(1)["parents"] == [0, 2, 2, 0] and four.leader == 2
    _, child, parent, _ = four.learners
    assert same(child, parent) and child.stats == parent.stats and child.stats is not parent.stats
    assert (
        0.5 <= child.settings.terms.explore / parent.settings.terms.explore <= 2
        and child.settings.terms.explore != parent.settings.terms.explore
    )
    moments = parent.state()["moments"]["norm.weight"]["exp_avg"].clone()
    assert torch.equal(child.state()["moments"]["norm.weight"]["exp_avg"], moments)
    train.train_step(child, POKER, 1)
    assert not same(child, parent) and torch.equal(parent.state()["moments"]["norm.weight"]["exp_avg"], moments)


@pytest.mark.parametrize(
    "given",
    [{}, {"pop_size": 10_000}, {"join": ("0,1,1/0,1,1",)}, {"env": "tictactoe"}, {"env": "minesweeper"}],
)
def test_validation_is_neither_trained_on_nor_tested(given):
    args = settings(learners=2, **given)
    game = loading.by_name(args.game.env)
    tested = [*population.named_pool(game, args.tasks, "test"), *opponents.unseen(game, game.HELD_OUT, ())]
    used = [*population.training_pool(learners.without_validation(game), args.tasks), *tested]
    validation = opponents.validation(game, args.tasks)
    assert validation
    for mine in validation:
        assert not [
            other for other in used if other.opponent == mine.opponent and any(d in other.deals for d in mine.deals)
        ]


def test_the_best_is_exported_and_lineage_is_logged(call, tmp_path):
    flags = ["--learners", 4, "--select-every", 2, "--steps", 3, "--lr", 0.02, "--memory", "history"]
    assert "best on validation" in call(train, *QUICK, *flags, "--out", "run")
    rows, report = lines(tmp_path / "run/metrics.jsonl"), json.loads((tmp_path / "run/eval.json").read_text())
    assert ["parents" in row for row in rows] == [False, True, False] and len(rows[0]["learners"]) == 4
    assert len(set(report["validation"])) > 1
    again = json.loads(call(evaluation, "--run", "run", "--opponents", *POKER.VALIDATION, "--json"))
    assert again["reward_by_episode"][-1] == report["validation"][report["learner"]] == max(report["validation"])
