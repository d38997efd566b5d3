"""The package as users install it, and the benchmark's own side."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from conftest import QUICK, ROOT, command


@pytest.mark.parametrize("how", ["wheel", "git"])
def test_nanomage_train_runs_outside_the_checkout(tmp_path, how):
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
    env = os.environ | {"PYTHONPATH": str(site)}
    assert "The run is in" in run(site / "bin/nanomage", "train", *QUICK, "--steps", "1", cwd=tmp_path, env=env)


def test_the_benchmark_prints_rows():
    flags = ["--model", "tiny", "--no-peers", "--repeats", 1, "--rows", "step-short", "generate", "--json"]
    done = command("benchmarks/run.py", *flags)
    assert done.returncode == 0, done.stderr
    step, generate = json.loads(done.stdout)
    assert (step["name"], generate["name"]) == ("step-short", "generate")
    assert {"peer", "ours_seconds", "peer_seconds"} <= step.keys()
    assert 8 * 512 < generate["ours_tokens"] < 8 * 512 + 64 * 256
