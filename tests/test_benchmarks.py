"""Each benchmark's script, at toy size."""

import json
import os
import sys
from pathlib import Path

import pytest
from conftest import ROOT, command

from nanomage import train

sys.path.append(str(ROOT / "benchmarks"))


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    import shapes

    folder = tmp_path_factory.mktemp("toy")
    shapes.save_shape("toy", folder)
    return folder


def rows(*flags):
    done = command("benchmarks/run.py", "--repeats", 1, "--json", *flags)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_prompt_that_is_shared_is_computed_once():
    [row] = rows("--model", "tiny", "--no-peers", "--rows", "generate")
    assert 8 * 512 < row["ours_tokens"] < 8 * 512 + 64 * 256


def test_trl_replays_our_step(toy):
    pytest.importorskip("trl")
    [row] = rows("--model", toy, "--toy", "--rows", "step-short")
    assert row["peer"] == "TRL GRPOTrainer" and row["peer_tokens"] > row["ours_tokens"] > 0


def test_trl_generates_after_the_prompts_that_we_did(toy, monkeypatch):
    pytest.importorskip("trl")
    import peer_trl

    model = peer_trl.load({"model": toy, "device": "cpu", "dtype": "float32", "threads": 1})
    seen = []

    def generate(ids, attention_mask, **options):
        seen.append([int(row.sum()) for row in attention_mask])
        return type(model).generate(model, ids, attention_mask=attention_mask, **options)

    monkeypatch.setattr(model, "generate", generate)
    one = [([1, 2, 3], [4], True), ([1, 2, 3, 4, 5], [6, 7], True), ([1, 2, 3, 4, 5, 6, 7, 8], [9], True)]
    other = [([1, 2, 9, 9], [4, 4, 4], True), ([1, 2, 9, 9, 4, 4, 4, 5], [6], True)]
    peer_trl.play(model, [one, other])
    assert [row[0] for row in seen] == [3, 5, 8] and [row[1] for row in seen[:2]] == [4, 8]


@pytest.mark.skipif("NANOMAGE_TEST_VLLM" not in os.environ, reason="NANOMAGE_TEST_VLLM names no Python that has vLLM")
def test_vllm_writes_as_many_tokens(tmp_path):
    import shapes

    shapes.save_shape("SmolLM2-135M", tmp_path)  # its kernels refuse the toy's small heads
    python = os.environ["NANOMAGE_TEST_VLLM"]
    [row] = rows("--model", tmp_path, "--toy", "--no-peers", "--rows", "generate", "--vllm-python", python)
    assert row["peer"] == "vLLM" and row["peer_seconds"] > 0


@pytest.mark.parametrize(
    "part, figure",
    [(part, "last_episode") for part in ("tiny", "default", "lora", "learners", "rehearse")]
    + [("paper", "update_tokens"), ("decode", "8 prompts, 8 replies each")],
)
def test_a_part_of_the_gpu_command(toy, tmp_path, part, figure):
    import gpu_parts

    assert figure in gpu_parts.PARTS[part]({"row": part, "model": str(toy), "folder": tmp_path / "run", "toy": True})


def test_the_gpu_command_runs_transformers_beside_us(tmp_path):
    pytest.importorskip("psutil")
    done = command("benchmarks/gpu.py", "--toy", "--parts", "generate", "--out", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "out").read_text())["peer"].startswith("transformers")


def test_a_part_that_fails_does_not_lose_the_others(tmp_path, monkeypatch):
    import gpu

    script = "import sys, time\nif 'tiny' in sys.argv[1]: 1 / 0\nif 'decode' in sys.argv[1]: time.sleep(60)"
    (tmp_path / "gpu_parts.py").write_text(script)
    monkeypatch.setattr(gpu, "HERE", tmp_path)
    flags = ["--toy", "--parts", "tiny", "decode", "paper", "--seconds-each", "3", "--out", str(tmp_path / "out")]
    monkeypatch.setattr(sys, "argv", ["gpu.py", *flags])
    with pytest.raises(SystemExit) as stop:
        gpu.main()
    crashed, hung, last = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert stop.value.code and "exit status 1" in crashed["failed"] and "stopped after" in hung["failed"]
    assert last["part"] == "paper" and "failed" not in last


def test_leducs_exact_last_hand_agrees_with_sampling(call, capsys):
    import leduc

    flags = "--env openspiel:leduc_poker --model tiny --preset grpo --episodes 1 --steps 0 --eval-tasks 2048"
    call(train, *flags.split(), "--out", "run")
    low, high = json.loads(Path("run/eval.json").read_text())["reward_by_episode_ci"][0]
    leduc.main("run", 64)
    mean, error = capsys.readouterr().out.split(":")[1].split("+-")
    assert low < float(mean) < high and float(error) == 0
