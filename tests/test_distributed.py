"""Two CPU processes under torchrun, against one."""

import pytest
import torch
from conftest import QUICK, command
from test_runs import lines, outcome

from nanomage import train

FREE_PORT = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
TORCHRUN = f"-m torch.distributed.run --nproc-per-node 2 {FREE_PORT}".split()
UNEVEN = [*QUICK, "--groups", "3", "--group-size", "3", "--token-budget", "200", "--minibatch", "0", "--kl", "0.1"]


def torchrun(*flags):
    done = command("train.py", *flags, launcher=TORCHRUN)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "flags", [[], ["--shard"], ["--shard", "--lora", "2", "--recompute"], ["--shard", "--frozen", "0.5"]]
)
def test_two_processes_get_the_gradient_of_one(call, tmp_path, flags):
    call(train, *UNEVEN, *flags[1:], "--steps", 1, "--out", "one")
    assert torchrun(*UNEVEN, *flags, "--steps", 1, "--out", tmp_path / "two").count("The run is in") == 1
    one, two = (torch.load(tmp_path / run / "state.pt") for run in ("one", "two"))
    assert one["stats"] == two["stats"]
    torch.testing.assert_close(two["moments"], one["moments"], atol=1e-7, rtol=1e-3)  # a multiple of the gradient
    [a], [b] = (lines(tmp_path / run / "metrics.jsonl") for run in ("one", "two"))
    assert a["reward_by_episode"] == b["reward_by_episode"] and b["grad_norm"] == pytest.approx(
        a["grad_norm"], rel=1e-4
    )
    assert a["grad_norm"] > 0


@pytest.mark.parametrize("flags", [[], ["--lora", "2"]])
def test_sharding_in_bf16(call, tmp_path, flags):
    call(train, *UNEVEN, *flags, "--dtype", "bf16", "--steps", 1, "--out", "one")
    torchrun(*UNEVEN, *flags, "--dtype", "bf16", "--shard", "--steps", 1, "--out", tmp_path / "two")
    one, two = (torch.load(tmp_path / run / "state.pt")["moments"] for run in ("one", "two"))
    a, b = (torch.cat([moments["exp_avg"].flatten() for moments in run.values()]) for run in (one, two))
    assert b.dtype == torch.float32 and (a - b).norm() < 0.05 * a.norm()


def test_a_sharded_run_resumes_exactly_and_on_one_process(call, tmp_path):
    torchrun(*UNEVEN, "--shard", "--steps", 4, "--out", tmp_path / "whole")
    torchrun(*UNEVEN, "--shard", "--steps", 2, "--decay-steps", 4, "--out", tmp_path / "parts")
    torchrun("--resume", tmp_path / "parts", "--steps", 4)
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")
    call(train, "--resume", "parts", "--steps", 5, "--no-shard")
    assert len(lines(tmp_path / "parts/metrics.jsonl")) == 5


def test_no_hang_when_a_process_has_nothing_to_play_or_to_learn(tmp_path):
    """One meta-episode a step leaves a process idle. Its first return equals the mean, so no turn has an advantage."""
    flags = "--groups 1 --group-size 1 --estimator reinforce --episodes 1 --explore 0 --gamma-step 1"
    torchrun(*QUICK, *flags.split(), "--shard", "--pop-size", 1, "--steps", 4, "--out", tmp_path / "run")
    signal = [row["turns_with_signal"] for row in lines(tmp_path / "run/metrics.jsonl")]
    assert signal[0] == 0 < max(signal)


def test_learners_and_model_opponents_on_two_processes(call, tmp_path):
    flags = [*QUICK, "--learners", 2, "--select-every", 1, "--pop-size", 1, "--join", "self", "--steps", 1]
    call(train, *flags, "--out", "one")
    torchrun(*flags, "--out", tmp_path / "two")
    [a], [b] = (lines(tmp_path / run / "metrics.jsonl") for run in ("one", "two"))
    assert a["learners"] == b["learners"] and "self" in b["reward_by_opponent"] and len(b["validation"]) == 2
