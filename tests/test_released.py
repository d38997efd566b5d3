"""Run folders of each released format open whole.

released/format-1.tar.xz was written by commit 820b3cb, two steps a run; each config.json has its flags. `base` is a
small random Llama that most of them began from, and HERE stands for the folder that they are unpacked in.
"""

import json
import tarfile

import pytest
from conftest import ROOT
from test_runs import contents, lines

from nanomage import eval as evaluation
from nanomage import play, report, train


@pytest.fixture(params=["plain", "form", "learners", "lora", "levels", "grpo", "think"])
def run(request, tmp_path):
    with tarfile.open(ROOT / "tests/released/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    config = tmp_path / request.param / "config.json"
    config.write_text(config.read_text().replace("HERE", tmp_path.as_posix()))
    return config.parent


def means(figures, like):
    """Those that the release had, less the intervals, which now take the task as their unit."""
    if isinstance(like, dict):
        return {key: means(figures[key], x) for key, x in like.items() if key != "tasks" and not key.endswith("_ci")}
    return [x and round(x, 9) for x in figures] if isinstance(figures, list) else figures


def test_it_evaluates_to_the_same_figures_reports_plays_and_resumes(call, run):
    then, kept = json.loads((run / "eval.json").read_text()), contents(run / "evaluations")
    assert means(json.loads(call(evaluation, "--run", run, "--json")), then) == means(then, then)
    assert "those of step 2" in report.write([run]).read_text("utf-8")
    assert "At step 2" in call(play, "--run", run, "--opponent", next(iter(then["by_opponent"])))

    log = lines(run / "metrics.jsonl")
    assert "At step 3" in call(train, "--resume", run, "--steps", 3)
    assert lines(run / "metrics.jsonl")[:2] == log and kept.items() <= contents(run / "evaluations").items()
    now = json.loads(call(evaluation, "--run", run, "--json", "--transcripts", "t.jsonl"))
    assert now["step"] == 3 and "changed" not in now and "those of step 3" in report.write([run]).read_text("utf-8")
    assert len(lines(run / "metrics.jsonl")[2]["pass_at"]) == len(log[0]["pass_at"])
    if run.name == "think":
        assert all("Think briefly" in meta["turns"][0]["prompt"] for meta in lines(run / "transcripts.jsonl"))
    if run.name == "levels":
        assert {meta["deal"] for meta in lines(run.parent / "t.jsonl")} == {1, 9, 17}
