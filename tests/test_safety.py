"""No run is lost, and no figure is passed off as another: inputs, steps, failing games and damaged files."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from conftest import QUICK, ROOT, command, random_hf
from test_distributed import TORCHRUN
from test_runs import contents, lines, outcome
from test_settings import COIN

from nanomage import eval as evaluation
from nanomage import play, report, train
from nanomage.runner import guard, runs

SMALL = [*QUICK, "--episodes", 2, "--memory", "history", "--pop-size", 1]
FAILS_LATE = """\
import os, sys, time
from pathlib import Path
from nanomage.envs import Ask, End
RULES = "Call it."
OPPONENTS, VALIDATION = {{"bent": (9, 1), "other": (1, 9)}}, ("other",)
CALLS = []
def play(opponent, seat, deal, luck):
    text, actions, reward, log = " you call", ("heads", "tails"), 1, Path({log!r})
    if log.exists() and log.read_text().count("\\n") == 2 and not log.with_name("mended").exists():
        CALLS.append(1)
        if {when}: {fault}
    call = yield Ask(text, actions)
    return End(".", reward if call == "heads" else reward and 0, call == "heads")
"""


def evaluated(call, *flags):
    return json.loads(call(evaluation, *flags, "--json"))


@pytest.mark.parametrize("edited", ["game.py", "words.py", "data/list.txt"])
def test_an_edited_input_is_refused_on_resuming_and_kept_apart_in_an_evaluation(call, refused, tmp_path, edited):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/list.txt").write_text("a")
    (tmp_path / "words.py").write_text("")
    (tmp_path / "game.py").write_text(COIN + "from_data = lambda folder: None\nif 0: import words\n")
    call(train, *SMALL, "--env", "game.py", "--data", "data", "--steps", 1, "--out", "data/run")
    before, flag = contents(tmp_path / "data/run"), "--data" if "data" in edited else "--env"
    assert b'"nanomage": "0.' in before[tmp_path / "data/run/inputs.json"]
    with (tmp_path / edited).open("a") as file:
        file.write("# more")
    assert flag in refused(train, "--resume", "data/run", "--steps", 2)
    assert flag in evaluated(call, "--run", "data/run")["changed"][0]
    assert before.items() <= contents(tmp_path / "data/run").items()
    assert "changed" not in runs.read_evaluations(tmp_path / "data/run")[""]


@pytest.mark.parametrize(
    "flags, named",
    [("--model a/model --lora 2", "--model"), ("--model a/model --kl 0.1", "--model"), ("--join run:a", "opponent")],
)
def test_a_base_or_an_opponent_that_trained_on_is_refused(call, refused, tmp_path, flags, named):
    call(train, *SMALL, "--steps", 1, "--out", "a")
    call(train, *SMALL, *flags.split(), "--eval-tasks", 4, "--steps", 1, "--out", "b")
    shutil.copytree(tmp_path / "a", tmp_path / "kept")
    call(train, "--resume", "a", "--steps", 2)
    before = contents(tmp_path / "b")
    assert named in refused(train, "--resume", "b", "--steps", 2) and contents(tmp_path / "b") == before
    call(train, "--resume", "b", "--steps", 2, *flags.replace("a/", "kept/").replace(":a", ":kept").split())


def test_a_hub_model_offline_with_a_partial_cache_and_then_with_its_main_moved(tmp_path):
    repo, env = tmp_path / "hub/models--some--toy", dict(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path / "hub"))
    (repo / "refs").mkdir(parents=True)
    (repo / "trees").mkdir()
    for revision, family in (("a" * 40, "llama"), ("b" * 40, "qwen2")):
        random_hf(repo / "snapshots" / revision, family)
        listing = {"format_version": 1, "files": {"never_fetched.json": {"size": 9, "blob_id": "c" * 40}}}
        (repo / f"trees/{revision}.json").write_text(json.dumps(listing))
    (repo / "refs/main").write_text("a" * 40)
    done = command("train.py", *SMALL, "--model", "some/toy", "--lora", 2, "--steps", 0, "--out", tmp_path / "r", **env)
    assert done.returncode == 0, done.stderr
    (repo / "refs/main").write_text("b" * 40)
    assert "a" * 40 in command("train.py", "--resume", tmp_path / "r", "--steps", 1, **env).stderr


def test_every_output_names_the_step_of_the_weights(call, refused, tmp_path, monkeypatch):
    call(train, *SMALL, "--steps", 1, "--out", "run")
    with monkeypatch.context() as patched:  # the model is saved, and then the disk is full
        patched.setattr("torch.save", lambda *_: (_ for _ in ()).throw(OSError("full")))
        refused(train, "--resume", "run", "--steps", 2)
    assert evaluated(call, "--run", "run")["step"] == evaluated(call, "--model", "run/model")["step"] == 2
    runs.append(tmp_path / "run/metrics.jsonl", lines(tmp_path / "run/metrics.jsonl")[-1])  # as after a kill
    for script, flags in ((evaluation, []), (play, ["--opponent", "folder"])):
        assert "At step 2 (the log goes on to step 3)" in call(script, "--run", "run", *flags)


def test_an_evaluation_overwrites_nothing_that_training_or_the_user_wrote(call, refused, tmp_path):
    call(train, *SMALL, "--steps", 1, "--learners", 2, "--out", "run")
    run, before = tmp_path / "run", contents(tmp_path / "run/evaluations")
    slow = evaluated(call, "--run", "run")
    assert "validation" in slow and before.items() <= contents(run / "evaluations").items()
    call(train, "--resume", "run", "--steps", 2)
    runs.write_evaluation(run, slow, by_training=False)  # it began before training ended
    assert runs.read_json(run / "eval.json")["step"] == runs.read_evaluations(run)[""]["step"] == 2
    (tmp_path / "mine.txt").write_text("notes")
    assert "exists" in refused(evaluation, "--run", "run", "--transcripts", "mine.txt")


@pytest.mark.parametrize(
    "fault, line, flags",
    [
        ("raise TimeoutError('no answer')", 11, []),
        ("sys.exit()", 11, []),
        ("time.sleep(60)", 11, []),
        ("exec('while True:\\n try: time.sleep(60)\\n except Exception: pass')", 11, []),
        ("actions = ()", 12, []),
        ("text = None", 12, []),
        ("reward = None", 13, []),
        ("yield from (Ask(text, actions) for _ in iter(int, 1))", 11, ["--groups", 1, "--group-size", 2]),
        ("1 / 0", 11, ["--learners", 2, "--select-every", 1]),
    ],
)
def test_a_game_that_fails_late_loses_no_step(call, refused, tmp_path, monkeypatch, fault, line, flags):
    monkeypatch.setattr(guard, "PATIENCE", 1)
    monkeypatch.setattr(guard, "MOST_TURNS", 30)
    when = "len(CALLS) > 60" if "--learners" in flags else "True"  # once the first learner has taken its step
    source = FAILS_LATE.format(log=str(tmp_path / "run/metrics.jsonl"), when=when, fault=fault)
    (tmp_path / "game.py").write_text(source)
    flags = [*SMALL, *flags, "--env", "game.py", "--steps", 4]
    error = refused(train, *flags, "--out", "run")
    assert f"game.py, line {line}:" in error and "--resume run" in error
    assert torch.load(tmp_path / "run/state.pt")["step"] == 2
    (tmp_path / "run/mended").touch()
    call(train, "--resume", "run")
    call(train, *flags, "--out", "whole")
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


def test_a_game_that_fails_in_one_process_is_saved_by_all(tmp_path):
    source = FAILS_LATE.format(log=str(tmp_path / "run/metrics.jsonl"), when="os.environ['RANK'] == '1'", fault="1 / 0")
    (tmp_path / "game.py").write_text(source)
    flags = [*SMALL, "--env", tmp_path / "game.py", "--steps", 4, "--out", tmp_path / "run"]
    done = command("train.py", *flags, launcher=TORCHRUN)
    assert "game.py, line 11" in done.stderr and torch.load(tmp_path / "run/state.pt")["step"] == 2


def test_a_greedy_policy_that_never_ends_an_episode_is_stopped(refused, tmp_path, monkeypatch):
    monkeypatch.setattr(guard, "MOST_TURNS", 100)
    monkeypatch.setattr(
        "nanomage.engine.generate.Sampler.choose",
        lambda _, asked: [type("R", (), {"ids": r.choices[0]}) for r in asked],
    )
    source = COIN.replace("    won =", "    while (yield Ask(' again', ('yes', 'no'))) == 'yes': pass\n    won =")
    (tmp_path / "game.py").write_text(source)
    for script in (train, evaluation):
        assert "game.py, line 5: an episode had not ended" in refused(script, "--model", "tiny", "--env", "game.py")


def test_a_closed_log_saves_and_stops(tmp_path):
    words = [sys.executable, ROOT / "train.py", *map(str, SMALL), "--steps", "100000", "--out", tmp_path / "run"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        while not (line := process.stdout.readline()).startswith(b"step 2 "):
            assert line and b"\r" not in line
        process.stdout.close()
    assert torch.load(tmp_path / "run/state.pt")["step"] == len(lines(tmp_path / "run/metrics.jsonl")) >= 2


def test_steps_with_nothing_to_learn_from_are_named_once(tmp_path):
    (tmp_path / "game.py").write_text(COIN.replace('("heads", "tails")))', '("guess[...]",)))'))
    done = command("train.py", *SMALL, "--env", tmp_path / "game.py", "--steps", 5, "--out", tmp_path / "run")
    assert done.stderr.count("no turn had an advantage") == 1


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_a_forks_run_opens_and_what_is_unknown_is_named(call, refused, tmp_path):
    for name in ("stock", "fork"):
        call(train, *SMALL, "--steps", 1, "--out", name)
    edit(tmp_path / "fork/config.json", curiosity=0.5, returns="mine")
    assert '--returns "mine", --curiosity 0.5' in evaluated(call, "--run", "fork")["changed"][0]
    assert "Its chips" in call(play, "--run", "fork", "--opponent", "folder")
    assert "--curiosity 0.5" in report.write([tmp_path / "stock", tmp_path / "fork"]).read_text("utf-8")
    assert "--curiosity" in refused(train, "--resume", "fork")


@pytest.mark.parametrize(
    "file, changes",
    [
        ("config.json", {"betas": [0.9]}),
        ("config.json", {"opponents": [1]}),
        ("config.json", {"format": "1"}),
        ("eval.json", {"pass_at": "high"}),
        ("eval.json", {"reward_by_episode": [1.0]}),
        ("eval.json", {"by_opponent": {"x": []}}),
        ("eval.json", {"step": None}),
    ],
)
def test_a_damaged_file_gets_one_short_line(call, refused, tmp_path, monkeypatch, file, changes):
    call(train, *SMALL, "--steps", 0, "--out", "run")
    edit(tmp_path / "run" / file, **changes)
    monkeypatch.setattr(report, "available", lambda: True)
    assert file in (line := refused(report, "run")) and len(line) < 300


@pytest.mark.parametrize("flags", [[], ["--lora", 2], ["--learners", 3, "--lr", 0.03]])
def test_a_missing_model_is_rebuilt_from_the_state(call, tmp_path, flags):
    call(train, *SMALL, *flags, "--steps", 2, "--out", "run")
    before, figures = outcome(tmp_path / "run"), evaluated(call, "--run", "run")
    shutil.rmtree(tmp_path / "run/model")
    assert evaluated(call, "--run", "run") == figures and outcome(tmp_path / "run") == before
    (tmp_path / "run/model/chat_template.jinja").unlink()
    call(train, "--resume", "run")
    assert outcome(tmp_path / "run") == before and (tmp_path / "run/model/chat_template.jinja").exists()


def test_a_model_is_not_rebuilt_from_a_base_that_has_changed(call, refused, tmp_path):
    random_hf(tmp_path / "base")
    call(train, *SMALL, "--model", "base", "--steps", 1, "--out", "run")
    edit(tmp_path / "base/config.json", rms_norm_eps=0.1)
    call(train, "--resume", "run", "--steps", 2)  # which does not need it
    shutil.rmtree(tmp_path / "run/model")
    assert "changed" in refused(evaluation, "--run", "run")
