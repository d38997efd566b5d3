"""train.py as users run it: flags, the run folder, resuming, and being interrupted."""

import json
import signal
import subprocess
import sys
import time

import pytest
import torch
import transformers
from conftest import QUICK, ROOT, command, hf_logits, random_hf, resolve
from safetensors.torch import load_file

from nanomage import check, train
from nanomage import eval as evaluation
from nanomage.config import Settings
from nanomage.runner import cli, runs


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def outcome(run):
    """All of a run that must not depend on how it was interrupted."""
    metrics = [{k: v for k, v in row.items() if "seconds" not in k} for row in lines(run / "metrics.jsonl")]
    weights = {name: tensor.tolist() for name, tensor in load_file(run / "model/model.safetensors").items()}
    return metrics, lines(run / "transcripts.jsonl"), weights, torch.load(run / "state.pt")["stats"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_tiny_model_learns_to_adapt(call, tmp_path):
    printed = call(train, "--model", "tiny", "--steps", 40, "--device", "cpu")
    assert printed.count("\nagainst ") == 2 and printed.count("   reflection: ") == 4
    assert "At step 0" in printed and "At step 40" in printed and "runs/poker-1" in printed
    report = json.loads((tmp_path / "runs/poker-1/eval.json").read_text())
    assert report["exact"] and report["reward_by_episode"][-1] > 0.4 > report["yardsticks"]["memoryless"]
    assert report["true_reflections"] == 1
    assert all(report[test]["reward_by_episode"][-1] < 0.21 for test in ("blanked", "swapped"))


def test_with_no_memory_it_stays_at_the_memoryless_yardstick(call, tmp_path):
    call(train, "--model", "tiny", "--steps", 40, "--memory", "none", "--out", "run", "--device", "cpu")
    report = json.loads((tmp_path / "run/eval.json").read_text())
    assert 0.1 < report["reward_by_episode"][-1] <= report["yardsticks"]["memoryless"] + 1e-9


def test_the_run_folder(call, tmp_path):
    call(train, *QUICK, "--steps", 1, "--lr", 0, "--out", "run")
    run = tmp_path / "run"
    config = json.loads((run / "config.json").read_text())
    assert config.keys() == {"format", *cli.hints(Settings)}
    [row], [transcript] = lines(run / "metrics.jsonl"), lines(run / "transcripts.jsonl")
    assert row["step"] == 1 and len(row["reward_by_episode"]) == 3 and 0 <= row["flat_groups"] <= 1
    assert not [name for name in [*row, *transcript] if f"`{name}`" not in (ROOT / "docs/runs.md").read_text()]

    hf = transformers.AutoModelForCausalLM.from_pretrained(run / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    for turn in transcript["turns"]:
        assert tokenizer.decode(turn["prompt_ids"]) == turn["prompt"]
        logits = hf_logits(hf, turn["prompt_ids"] + turn["reply_ids"])[len(turn["prompt_ids"]) - 1 :]
        expected, reply = [], turn["reply_ids"]
        for i, token in enumerate(reply):
            legal = sorted({ids[i] for ids in turn["choice_ids"] if ids[:i] == reply[:i]})
            expected.append(logits[i, legal].log_softmax(0)[legal.index(token)].item())
        assert turn["logprobs"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--estimator", "reinforce", "--kl", 0.1, "--deal", "fresh", "--pop-size", 10, "--episodes", 2],
        ["--lora", 2, "--kl", 0.1, "--minibatch", 40, "--dtype", "bf16"],
        ["--learners", 3, "--select-every", 2, "--memory", "history"],
        ["--learners", 2, "--select-every", 2, "--lora", 2, "--kl", 0.1, "--episodes", 2],
        ["--pop-size", 1, "--join", "self", "self-2", "--snapshot-every", 2, "--eval-tasks", 8],
        ["--frozen", 0.5, "--dtype", "bf16", "--minibatch", 40, "--episodes", 2],
        ["--style", "think", "--rehearse", 4, "--episodes", 1],
        ["--no-quote", "--switch-at", 2, "--episodes", 2, "--no-test-reflections"],
    ],
)
def test_resuming_is_exact(call, tmp_path, flags):
    state = torch.get_rng_state()
    call(train, *QUICK, *flags, "--steps", 6, "--out", "whole")
    assert torch.equal(torch.get_rng_state(), state)
    call(train, *QUICK, *flags, "--steps", 3, "--decay-steps", 6, "--out", "parts")
    call(evaluation, "--run", "parts", "--temperature", 1, "--tasks", 8)
    with (tmp_path / "parts/metrics.jsonl").open("a") as file:
        file.write('{"step": 4}\n{"ste')  # as a kill after the checkpoint would leave it
    call(train, "--resume", "parts", "--steps", 6)
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")
    assert json.loads((tmp_path / "parts/config.json").read_text())["steps"] == 6


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGKILL])
def test_a_signal_under_another_hash_seed(call, tmp_path, monkeypatch, number):
    run = tmp_path / "run"
    monkeypatch.setenv("PYTHONHASHSEED", str(int(number)))
    # Saving at every step, the process spends much of its time in the middle of a save.
    flags = [*QUICK, "--steps", "1000", "--out", run, "--save-minutes", "0" if number == signal.SIGKILL else "5"]
    with subprocess.Popen(
        [sys.executable, ROOT / "train.py", *flags],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: [signal.signal(each, signal.SIG_DFL) for each in (signal.SIGINT, signal.SIGHUP)],
    ) as process:
        while not ((run / "metrics.jsonl").exists() and (run / "metrics.jsonl").read_text().count("\n") >= 3):
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(number)
        printed = process.communicate(timeout=120)[0]
    step = torch.load(run / "state.pt")["step"]
    if number != signal.SIGKILL:
        assert f"--resume {run}" in printed and "Traceback" not in printed and "step 2 of 1000" in printed
        assert step == len(lines(run / "metrics.jsonl"))
    transformers.AutoModelForCausalLM.from_pretrained(run / "model")
    call(train, "--resume", run, "--steps", step + 2)
    call(train, *QUICK, "--steps", step + 2, "--decay-steps", 1000, "--out", "whole")
    assert outcome(run) == outcome(tmp_path / "whole")


@pytest.mark.parametrize("writer", ["torch.save", "nanomage.engine.files.save_file"])
def test_a_full_disk_keeps_the_last_checkpoint(call, refused, tmp_path, monkeypatch, writer):
    def fill_disk(_, path, *__):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    call(train, *QUICK, "--steps", 4, "--out", "whole")
    call(train, *QUICK, "--steps", 2, "--decay-steps", 4, "--out", "run")
    with monkeypatch.context() as patched:
        patched.setattr(writer, fill_disk)
        assert "No space left" in refused(train, "--resume", "run", "--steps", 4)
    assert not list((tmp_path / "run").glob("*partial*"))
    call(evaluation, "--run", "run")
    call(train, "--resume", "run")
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


def test_a_run_is_never_overwritten(call, refused, tmp_path):
    call(train, *QUICK, "--steps", 2)
    run = tmp_path / "runs/poker-1"
    before = contents(run)
    assert "poker-2" in call(train, *QUICK, "--steps", 0)
    assert "--resume" in refused(train, *QUICK, "--out", run)
    assert "--lr" in refused(train, "--resume", run, "--lr", 1)
    assert "--steps" in refused(train, "--resume", run, "--steps", 1)
    assert "--transcripts" in refused(evaluation, "--run", run, "--transcripts", run / "transcripts.jsonl")
    with runs.locked(run):
        assert "another process" in refused(train, "--resume", run, "--steps", 3)
    assert contents(run) == before

    (run / "state.pt").write_bytes(before[run / "state.pt"][:1000])
    assert "damaged" in refused(train, "--resume", run)
    (run / "state.pt").unlink()
    assert "missing" in refused(train, "--resume", run)
    assert (run / "metrics.jsonl").read_bytes() == before[run / "metrics.jsonl"]


def test_a_newer_format_is_refused(refused, tmp_path):
    (tmp_path / "config.json").write_text('{"format": 99}')
    assert "format 99" in refused(evaluation, "--run", tmp_path)


@pytest.mark.parametrize(
    "flags, named",
    [
        ("--env pokr", "poker"),
        ("--pop-size 0", "--pop-size"),
        ("--pop-size eight", "--pop-size"),
        ("--popsize 8", "--popsize"),
        ("--memory all", "--memory"),
        ("--steps", "--steps"),
        ("--group-size 1 --estimator grpo", "--group-size"),
        ("--lr nan", "--lr"),
        ("--temperature 0", "--temperature"),
        ("--top-p 1.5", "--top-p"),
        ("--opponents shark", "shark"),
        ("--opponents maniac 1,1,1/1,1,1", "the same"),
        ("--opponents maniac --pop-size 3", "--pop-size and --opponents"),
        ("--pop-size 2 --weights 1", "--weights"),
        ("--pop-size 2 --weights 1 0", "--weights"),
        ("--resume nowhere", "nowhere"),
        ("--episodes 1000000", "--episodes must be at least 1 and at most 1,000"),
        ("--groups 1000000000", "--groups"),
        ("--groups 100000 --group-size 100000", "--group-size"),
        ("--learners 10000", "--learners"),
        ("--steps 1.5", "--steps"),
        ("--shard", "torchrun"),
        ("--switch-at 1", "--switch-at"),
        ("--join run:nowhere", "nowhere"),
        ("--env sokoban --join self", "two-player"),
        ("--env probe --learners 2", "VALIDATION"),
        ("--model ./no/such/folder", "./no/such/folder"),
        ("--model tiny --prompt-tokens 5", "--prompt-tokens"),
        ("--model tiny --style think --reply-tokens 9000", "--reply-tokens"),
    ],
)
def test_a_bad_flag_gets_one_line_before_any_weights_load(refused, monkeypatch, tmp_path, flags, named):
    monkeypatch.delattr("nanomage.engine.files.load")
    assert named in refused(train, *flags.split())
    assert not list(tmp_path.iterdir())


def test_a_failed_download_gets_one_line(refused, monkeypatch):
    def fail(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr("nanomage.engine.files.snapshot_download", fail)
    assert "--model nobody/nothing" in refused(train, "--model", "nobody/nothing")


def test_no_network(tmp_path):
    done = command(
        "train.py",
        "--out",
        tmp_path / "run",
        HF_HUB_OFFLINE="1",
        HF_HOME=str(tmp_path / "hub"),
        HF_HUB_CACHE=str(tmp_path / "hub"),
    )
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1 and "--model tiny" in done.stderr


@pytest.mark.parametrize("script", ["train.py", "eval.py", "check.py", "sweep.py", "report.py", "play.py"])
def test_help_does_not_import_torch(script):
    done = command(script, "--help", launcher=["-X", "importtime"])
    assert done.returncode == 0 and "--help" in done.stdout and "torch" not in done.stderr


def test_the_paper_preset_and_flags_over_it(call, tmp_path):
    args = resolve({"preset": "paper"})
    assert (args.run.model, args.tasks.groups, args.tasks.group_size, args.run.steps, args.update.lr) == (
        "Qwen/Qwen3-4B",
        16,
        8,
        150,
        1e-6,
    )
    assert (args.play.memory, args.terms.kl, args.credit.rescale, args.credit.anchor, args.tasks.pop_size) == (
        "reflections",
        0.1,
        False,
        "across",
        3,
    )
    # Flags that repeat a plain default must win too.
    flags = ["--reply-tokens", 8, "--steps", 1, "--kl=0", "--no-stop-at-success", "--pop_size", 8, "--eval-tasks", 4]
    call(train, "--preset", "paper", *QUICK, *flags, "--out", "run")
    args = Settings.of(runs.read_settings(tmp_path / "run")[0])
    assert (args.terms.kl, args.play.stop_at_success, args.tasks.pop_size, args.tasks.weights, args.update.lr) == (
        0,
        False,
        8,
        (),
        1e-6,
    )
    assert lines(tmp_path / "run/metrics.jsonl")[0]["valid_actions"] == 0


def test_check_passes_a_sound_model_and_fails_a_wrong_forward(call, tmp_path, monkeypatch, capsys):
    random_hf(tmp_path / "m", "qwen3", head_dim=8)
    printed = call(check, "--model", "m")
    assert printed.count("ok  ") >= 4 and "FAIL" not in printed
    monkeypatch.setattr("nanomage.model.rotate", lambda x, cos, sin: x)
    with pytest.raises(SystemExit):
        call(check, "--model", "m")
    assert "FAIL  largest logit" in capsys.readouterr().out
