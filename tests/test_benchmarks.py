"""The benchmark's own side."""

import json

from conftest import command


def test_the_benchmark_prints_rows():
    flags = ["--model", "tiny", "--no-peers", "--repeats", 1, "--rows", "step-short", "generate", "--json"]
    done = command("benchmarks/run.py", *flags)
    assert done.returncode == 0, done.stderr
    step, generate = json.loads(done.stdout)
    assert (step["name"], generate["name"]) == ("step-short", "generate")
    assert {"peer", "ours_seconds", "peer_seconds"} <= step.keys()
    assert 8 * 512 < generate["ours_tokens"] < 8 * 512 + 64 * 256
