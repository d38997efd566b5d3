"""nanomage as a library."""

import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from conftest import QUICK, ROOT, command
from test_settings import COIN

from nanomage import eval as evaluation
from nanomage.errors import UserError
from nanomage.eval import evaluate
from nanomage.interactive import Player
from nanomage.runner import loading
from nanomage.train import train

SMALL = dict(model="tiny", groups=4, episodes=2, device="cpu")


def test_the_examples_in_the_docs_run_in_another_thread(call, capsys):
    names, cells = {}, re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    with ThreadPoolExecutor(1) as thread:
        for cell in cells:
            thread.submit(exec, cell, names).result()
    printed, played = capsys.readouterr().out, names["played"]
    assert len(cells) == 4 and "against bluffer" in printed and "against heavy-" in printed
    assert f"{played.turns[-1].advantage:+.3f}  {played.turns[-1].reply.strip()}" in printed
    assert names["report"] == json.loads(
        call(evaluation, "--run", "runs/a", "--opponents", "maniac", "folder", "--json")
    )


@pytest.mark.parametrize(
    "given, named",
    [
        (dict(step=3), "step"),
        (dict(steps="many"), "steps"),
        (dict(pop_size=0), "--pop-size"),
        (dict(memory="all"), "memory"),
        (dict(preset="grpo", memory="both"), "contradicts"),
        (dict(env=3), "RULES"),
    ],
)
def test_a_bad_keyword_raises(call, tmp_path, given, named):
    with pytest.raises(UserError, match=named):
        train(**SMALL | given)
    assert not list(tmp_path.iterdir())


def test_a_player_moves_as_it_is_evaluated(call, tmp_path):
    run = train(**SMALL, steps=np.int64(3), lr=0.03, memory="history", out=Path("run"))
    evaluate(run=run, transcripts="t.jsonl", seat="first", pop_size=2)
    player = Player(run=run)
    for meta in map(json.loads, (tmp_path / "t.jsonl").read_text().splitlines()):
        turn = meta["turns"][-1]
        move = player.move(turn["prompt"].rpartition("\n2.")[2], [x.strip() for x in turn["choices"]], meta["logs"][:1])
        assert move == turn["reply"].strip()
    with pytest.raises(UserError, match="no lessons"):
        player.move("Jack: you", ("check", "bet"), lessons=["bet"])


def test_a_game_from_python_resumes_and_an_edit_is_noticed(call):
    exec(COIN, game := {})
    run = train(**SMALL, env=game, steps=1)
    loading.ADOPTED.clear()  # as in another process
    with pytest.raises(UserError, match="env="):
        evaluate(run=run)
    assert evaluate(run=train(resume=run, env=game, steps=2))["step"] == 2
    exec(COIN.replace("won, won", "2 * won, won"), game)
    with pytest.raises(UserError, match="changed"):
        train(resume=run, env=game, steps=3)
    assert evaluate(run=run, env=game)["changed"]


def test_each_game_gets_its_own_neighbours_as_they_are_now(call, tmp_path):
    for folder, rules in (("a", "First."), ("b", "Second."), ("b", "Edited since.")):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "prompts.py").write_text(f"INTRO = {rules!r}")
        (tmp_path / folder / "game.py").write_text(COIN + "from prompts import INTRO as RULES")
        assert rules == Player(model="tiny", env=f"{folder}/game.py").game.RULES


def test_a_script_in_a_clone_leaves_a_games_neighbours_alone(tmp_path):
    for name in ("prompts", "model", "config", "errors"):
        (tmp_path / f"{name}.py").write_text(f"WORD = '{name}'")
    rules = "import config, errors, model, prompts\nRULES = prompts.WORD + model.WORD + config.WORD + errors.WORD"
    (tmp_path / "game.py").write_text(COIN + rules)
    done = command("train.py", *QUICK, "--env", tmp_path / "game.py", "--steps", 1, "--out", tmp_path / "run")
    assert "promptsmodelconfigerrors" in (tmp_path / "run/transcripts.jsonl").read_text(), done.stderr


@pytest.mark.parametrize("how", ["wheel", "git"])
def test_it_works_when_installed_beside_a_users_own_files(tmp_path, how):
    def run(*words, **options):
        done = subprocess.run(words, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    source, site, pip = tmp_path / "source", tmp_path / "site", [sys.executable, "-m", "pip"]
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "runs", "build", "venv", "*.egg-info"))
    if how == "wheel":
        run(*pip, "wheel", "--no-deps", "-w", tmp_path, source)
        [package] = tmp_path.glob("*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for words in (["init"], ["add", "."], ["commit", "-m", "test"]):
            run(*git, *words, cwd=source)
        package = f"git+{source.as_uri()}"
    run(*pip, "install", "--no-deps", "--target", site, package)
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"bin", "nanomage"}
    for name in ("prompts", "model", "config", "envs"):
        (tmp_path / f"{name}.py").write_text("MINE = True")
    options = dict(cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert "The run is in" in run(site / "bin/nanomage", "train", *QUICK, "--steps", "1", **options)
    code = "import model, nanomage; from nanomage.interactive import Player; print(Player(run='runs/poker-1').play()); "
    code += "import config, envs, prompts; assert model.MINE and config.MINE and envs.MINE and prompts.MINE; "
    printed = run(sys.executable, "-c", code + "print(nanomage.__version__, nanomage.__file__)", **options)
    assert "advantage" in printed and str(site) in printed and list(site.glob(f"nanomage-{printed.split()[-2]}.*"))
