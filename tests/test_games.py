"""What must hold of every game: it trains in both styles, replays, and says what it lacks."""

import gc
import importlib.util
import json
import os
import random
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from conftest import QUICK, ROOT, real_data, resolve, settings, small_shop, tiny_agent
from test_rollout import scripted

from nanomage import envs, population, rollout, train
from nanomage import eval as evaluation
from nanomage.engine.batching import drive
from nanomage.engine.generate import Reply
from nanomage.envs import Ask, Luck, advance
from nanomage.prompts import read_action
from nanomage.runner import loading

GAMES = ["tictactoe", "sokoban", "minesweeper", "webshop", "alfworld", str(ROOT / "examples/rps.py")]


def flags_for(env, tmp_path):
    if env == "alfworld":  # a few games, since each takes a second to compile
        pytest.importorskip("textworld")
        for split in ("valid_train", "valid_seen", "valid_unseen"):
            source = sorted(real_data(f"alfworld/json_2.1.1/{split}").glob("pick_and*"))[0]
            (tmp_path / "house" / split).mkdir(parents=True)
            (tmp_path / "house" / split / source.name).symlink_to(source)
        return {"env": env, "data": tmp_path / "house"}
    return {"env": env} | ({"data": small_shop(tmp_path)} if env == "webshop" else {})


def words(given):
    return [word for name, value in given.items() for word in (f"--{name}", value)]


def at_random(game, task, seed):
    rng, seen = random.Random(seed), []
    episode, action = game.play(task.member.opponent, task.seat, task.deal, Luck(seed)), None
    while isinstance(ask := advance(episode, action), Ask):
        seen.append(ask)
        action = rng.choice([*ask.actions, None])
        action = action and action.replace(envs.BLANK, "shirt")
    return [*seen, ask]


def tasks_of(given, count):
    args = settings(**given)
    game = loading.load(args)
    return game, population.draw_tasks(game, population.named_pool(game, args.tasks), "both", count, random.Random(0))


@pytest.mark.parametrize("env", GAMES)
@pytest.mark.parametrize("style", ["choose", "think"])
def test_it_trains_and_evaluates(call, tmp_path, env, style):
    small = ["--groups", 2, "--episodes", 2, "--reply-tokens", 3, "--eval-tasks", 4, "--memory", "both"]
    call(train, *QUICK, *small, *words(flags_for(env, tmp_path)), "--style", style, "--steps", 1, "--out", "run")
    [row] = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert row["update_tokens"] > 0 and row["grad_norm"] > 0 and row["valid_actions"] == (style == "choose")
    trained = json.loads((tmp_path / "run/eval.json").read_text())
    report = json.loads(call(evaluation, "--run", "run", "--json"))
    assert report == trained
    assert report["split"] == "test" or report["held_out"]["by_opponent"].keys().isdisjoint(row["reward_by_opponent"])


@pytest.mark.parametrize("env", GAMES)
def test_a_restart_is_the_same_task_from_its_start(tmp_path, env):
    (game, tasks), state = tasks_of(flags_for(env, tmp_path), 6), random.getstate()
    numpy_state = np.random.get_state()[1:3]
    first = [at_random(game, task, seed) for seed, task in enumerate(tasks)]
    assert first == [at_random(game, task, seed) for seed, task in enumerate(tasks)]
    assert random.getstate() == state
    np.testing.assert_equal(np.random.get_state()[1:3], numpy_state)


def test_a_restart_after_a_solve_and_after_a_death():
    for env, name, wanted in (("sokoban", "2-box-easy", True), ("minesweeper", "3-mines", False)):
        game, tasks = tasks_of({"env": env, "opponents": (name,)}, 200)
        task, seen = next(
            (t, seen) for t in tasks if len(seen := at_random(game, t, 0)) < 7 and seen[-1].success == wanted
        )
        assert at_random(game, task, 1)[0] == seen[0]


@pytest.mark.parametrize("env", ["sokoban", "minesweeper", "webshop"])
def test_what_is_cached_by_deal_is_bounded(tmp_path, env):
    game, tasks = tasks_of(flags_for(env, tmp_path), 60)
    caches = [
        x for x in loading.definitions(env).values() if hasattr(x, "cache_info") and x.cache_info().maxsize is None
    ]
    sizes = []
    for half in (tasks[:30], tasks[30:]):
        for task in half:
            at_random(game, task, 0)
        sizes.append([cache.cache_info().currsize for cache in caches])
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize("env", GAMES)
def test_ten_thousand_resets_leave_nothing_behind(tmp_path, env):
    game, tasks = tasks_of(flags_for(env, tmp_path), 4)

    def held_after(count):
        for i in range(count):
            member, seat, deal, *_ = tasks[i % 4]
            next(game.play(member.opponent, seat, deal, Luck(i % 100)))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    held_after(100)
    tracemalloc.start()
    before, after = held_after(100), held_after(10_000)
    tracemalloc.stop()
    assert after - before < 50_000


@pytest.mark.parametrize("env", GAMES)
def test_the_hash_seed_changes_nothing(tmp_path, env):
    data = f"Path({str(folder)!r})" if (folder := flags_for(env, tmp_path).get("data")) else None
    code = "import runpy; runpy.run_path('__main__.py'); from nanomage.runner.loading import *; "
    code += f"print(*game_check.sample_texts(by_name({env!r}, None, {data}), 20))"
    texts = [
        subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    ]
    assert len(texts[0]) > 2000 and texts[0] == texts[1]


@pytest.mark.parametrize("style, shown", [("choose", "box="), ("think", "# #")])
def test_a_view_or_a_picture_is_shown_for_its_turn_only(style, shown):
    agent, _, args = tiny_agent(env="sokoban", style=style)
    game, [task] = tasks_of({"env": "sokoban", "opponents": ("2-box",)}, 1)
    [meta] = drive(
        [rollout.meta_episode(game, rollout.MetaEpisode(task), agent.prompter, rollout.Seeds(Luck(0)))],
        scripted(pick=0),
    )
    last = agent.prompter.chat.decode(meta.turns[-1].prompt).removeprefix(game.RULES)
    assert len(meta.rewards) == args.play.episodes and shown not in last.partition("\n3.")[0] and shown in last


@pytest.mark.parametrize(
    "env, answer, action",
    [
        *(("tictactoe", text, "2,2") for text in ("(2, 2)", "2,2", "[2,2]", "2 2")),
        ("tictactoe", "4,1", None),
        ("minesweeper", "(6, 1)", "6,1"),
        ("sokoban", "Up, up, LEFT.", "up up left"),
        ("sokoban", "up up up up", None),
        ("webshop", " Search [blue\nshirt, 5 [new]] ", "search[blue shirt, 5 [new]]"),
        ("webshop", "search[]", None),
        ("webshop", "click[buy now]", None),
    ],
)
def test_spellings(tmp_path, env, answer, action):
    game, tasks = tasks_of(flags_for(env, tmp_path), 1)
    assert read_action(answer, next(game.play(tasks[0].member.opponent, 0, tasks[0].deal, Luck(0)))) == action


@pytest.mark.parametrize("style", ["choose", "think"])
def test_a_query_is_the_models_own(tmp_path, style):
    agent, _, args = tiny_agent(env="webshop", data=small_shop(tmp_path), style=style, memory="history", episodes=2)
    game, tasks = tasks_of({"env": "webshop", "data": args.game.data}, 1)
    chat, script = agent.prompter.chat, iter(["search[model7]", "click[1]", "click[buy now]"] * 2)

    def policy(requests):
        action = next(script)
        text = f"<action>{action}</action>" if style == "think" else f" {action}".removeprefix(" search[")
        return [Reply(chat.encode(text) + tuple(chat.eos) * (style == "think"))]

    [meta] = drive(
        [rollout.meta_episode(game, rollout.MetaEpisode(tasks[0]), agent.prompter, rollout.Seeds(Luck(0)))], policy
    )
    prompts = [chat.decode(turn.prompt) for turn in meta.turns]
    assert [prompt.count("Page 1 of 1") for prompt in prompts] == [0, 1, 1, 1, 2, 2]
    assert prompts[-1].count("search[model7]") == 2 and 0 < meta.rewards[0] == meta.rewards[1]


@pytest.mark.parametrize(
    "flags, named",
    [
        ("--env webshop", "--data"),
        ("--env webshop --data .", "items_shuffle"),
        ("--env alfworld", "alfworld"),
        ("--env alfworld --data nowhere", "alfworld"),
        ("--env sokoban --levels nowhere.txt", "nowhere.txt"),
        ("--env sokoban --seat second", "--seat"),
        ("--env sokoban --opponents 9-box", "2-box"),
        ("--env poker --levels a.txt", "--levels"),
        ("--env sokoban --data .", "--data"),
        ("--env nowhere.py", "nowhere.py"),
    ],
)
def test_what_is_missing_gets_one_line(refused, monkeypatch, flags, named):
    monkeypatch.delenv("ALFWORLD_DATA", raising=False)
    assert named in refused(train, *flags.split())


@pytest.mark.parametrize("env", ["webshop", "alfworld"])
def test_a_missing_extra_says_how_to_install_it(refused, monkeypatch, tmp_path, env):
    monkeypatch.setattr(importlib.import_module(f"nanomage.games.{env}"), "find_spec", lambda _: None)
    assert f"pip install '.[{env}]'" in refused(train, "--env", env, "--data", tmp_path)


@pytest.mark.parametrize("env", GAMES[:4])
def test_the_paper_preset_is_not_changed_by_a_games_own_defaults(tmp_path, env):
    args = resolve(flags_for(env, tmp_path) | {"preset": "paper"})
    assert (args.credit.returns, args.credit.estimator, args.credit.gamma_step, args.credit.gamma_traj) == (
        "paper",
        "gigpo",
        0.95,
        0.6,
    )
    assert (args.play.invalid_cost, args.play.memory, args.credit.success_only) == (
        0.5,
        "reflections",
        env == "webshop",
    )
