"""ALFWorld on the real engine and the real games."""

import random
import sys
from pathlib import Path

import pytest
from conftest import play_out, real_data

from nanomage import population
from nanomage.envs import Luck
from nanomage.games import alfworld
from nanomage.runner import loading, opponents

textworld = pytest.importorskip("textworld")


@pytest.fixture
def game():
    return loading.by_name("alfworld", None, real_data("alfworld"))


def stock(file, monkeypatch):
    """The engine as ALFWorld itself sets it up, with the planner's solution."""
    from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
    from textworld.envs import PddlEnv

    monkeypatch.setattr(sys, "argv", sys.argv)
    env = AlfredDemangler(PddlEnv(textworld.EnvInfos(won=True, admissible_commands=True)))
    env.load(str(file))
    return env, env.reset()


@pytest.mark.parametrize("kind", alfworld.TYPES)
def test_a_game_of_each_type_is_won(game, monkeypatch, kind):
    tasks = game.opponent(kind)
    deal = game.deals(tasks, "test")[0]
    env = stock(alfworld.games(tasks.root)[deal], monkeypatch)[0].unwrapped
    plan = env._pddl_state.replan(env._entity_infos)
    *asks, end = play_out(game.play(tasks, 0, deal, Luck(0)), plan)
    assert (end.reward, end.success) == (10, True)
    assert all(command in ask.actions for command, ask in zip(plan, asks, strict=True))
    unfinished = play_out(game.play(tasks, 0, deal, Luck(0)), plan[:-1] + [None] * 10)[-1]
    assert not unfinished.success and unfinished.reward in {"pick": [4], "look": [2]}.get(kind, [4, 6])


def test_interleaved_walks_agree_with_the_stock_engine(game, monkeypatch):
    rng, files = random.Random(0), alfworld.games(game.opponent("pick").root)
    walks = [(file, [], *stock(file, monkeypatch)) for file in (files[0], files[18], files[18])]
    for _ in range(12):
        for i, (file, history, env, state) in enumerate(walks):
            text, commands, won = alfworld.observe(file, tuple(history))
            assert " ".join(state.feedback.split()).endswith(text) and len(text) > 10
            assert (list(commands), won) == (state.admissible_commands, state.won)
            verb = rng.choice(sorted({command.split()[0] for command in commands} - {"look", "inventory"}))
            history.append(rng.choice([command for command in commands if command.startswith(verb)]))
            walks[i] = file, history, env, env.step(history[-1])[0]


@pytest.mark.parametrize(
    "kind, commands, parts",
    [
        ("pick", "take cup 1 from desk 1; go to shelf 2", 0),
        ("pick", "take mug 1 from desk 1; move mug 1 to desk 1; take mug 1 from desk 1", 1),
        ("pick", "take mug 1 from desk 1; put mug 1 in/on desk 1; go to shelf 2", 1),
        ("pick", "take mug 1 from desk 1; go to shelf 2; go to shelf 1", 2),
        ("heat", "take mug 1 from desk 1; cool mug 1 with fridge 1; go to shelf 2", 1),
        ("heat", "take mug 1 from desk 1; heat mug 1 with microwave 1; go to shelf 2", 3),
        ("two", "take mug 1 from desk 1; go to shelf 2; move mug 1 to shelf 2; look", 3),
    ],
)
def test_parts_done(kind, commands, parts):
    assert alfworld.parts_done(kind, Path("task-Mug-None-Shelf-1/trial/game"), commands.split("; ")) == parts


def test_brief():
    room = "You are in the middle of a room. Looking quickly around you, you see a bed 1, a shelf 2, and a shelf 1."
    assert alfworld.brief(room) == "Looking quickly around you, you see bed 1, shelf 1-2."
    seen = "You arrive at loc 9. On the bed 1, you see a pen 3, and a pen 1."
    assert alfworld.brief(seen) == "On the bed 1, you see pen 3, pen 1."


def test_a_shared_history_is_computed_once(game):
    tasks = game.opponent("look")
    alfworld.observe.cache_clear()
    for last in ("look", "look", "inventory"):
        play_out(game.play(tasks, 0, game.deals(tasks, "train")[0], Luck(0)), ["look", "look", last])
    assert alfworld.observe.cache_info().misses == 5


def test_the_splits_hold_only_solvable_games(game):
    pools = [population.make_pool(game, game.pool(8), (), split) for split in ("train", "test")]
    train, seen, unseen = (
        {d for member in pool for d in member.deals} for pool in (*pools, opponents.unseen(game, game.HELD_OUT, ()))
    )
    assert (len(train), len(seen), len(unseen), len(train | seen | unseen)) == (48, 24, 24, 96)


def test_the_folder_may_come_from_the_environment(monkeypatch, game):
    monkeypatch.setenv("ALFWORLD_DATA", str(real_data("alfworld/json_2.1.1")))
    assert alfworld.from_data(None)["OPPONENTS"] == game.OPPONENTS
