"""sweep.py: plans, skipping, interruption and the table."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from conftest import QUICK, ROOT
from scipy import stats
from test_runs import contents, outcome

from nanomage import eval as evaluation
from nanomage import sweep, train
from nanomage.analysis import comparison, plan, records

SMALL = [*QUICK, "--memory", "history", "--episodes", "2"]
PLAN = f"""
seeds = 2
flags = "{" ".join(SMALL)} --steps 1"
[one]
variants = {{ plain = "", "fast | loose" = "--lr 0.1" }}
[two]
eval = "--episodes 3"
measures = ["episode_3", "minutes"]
variants.again = "--lr 0.1"
"""


def rows(printed):
    return [[cell.strip(" |") for cell in line.split(" | ")] for line in printed.splitlines() if line.startswith("|")]


def test_the_table_is_the_runs_mean_interval_and_paired_difference(call, tmp_path):
    flags = ["--vary", "lr", "0", "0.03", "--out", "s", "--", *SMALL, "--steps", 2]
    header, _, plain, fast = rows(printed := call(sweep, *flags))
    a, b = (
        [json.loads((run / "eval.json").read_text())["reward_by_episode"][-1] for run in sorted(folder.iterdir())]
        for folder in (tmp_path / "s/lr/0", tmp_path / "s/lr/0.03")
    )
    assert header[1:4] == ["seeds", "last", "difference"] and len(a) == 3
    for cell, test in ((plain[2], stats.ttest_1samp(a, 0)), (fast[3], stats.ttest_rel(b, a))):
        mean, low, high = (float(x.strip("[],")) for x in cell.split())
        assert [low, high] == pytest.approx(test.confidence_interval(), abs=1e-3) and low < mean < high

    call(train, *SMALL, "--steps", 2, "--lr", 0.03, "--seed", 1, "--out", "alone")
    assert outcome(tmp_path / "alone") == outcome(tmp_path / "s/lr/0.03/seed-1")
    call(evaluation, "--run", "s/lr/0/seed-0", "--opponents", "folder")
    before = contents(tmp_path / "s")
    assert call(sweep, *flags) == printed and contents(tmp_path / "s") == before


def test_a_plan_shares_equal_runs_and_refuses_a_changed_one(call, refused, tmp_path):
    (file := tmp_path / "p.toml").write_bytes(PLAN.replace("\n", "\r\n").encode("utf-8-sig"))
    assert [row[1] for row in rows(call(sweep, "--plan", file, "--no-train"))[2:4]] == ["0"] * 2
    printed = call(sweep, "--plan", file)
    assert "episode_3" in printed and r"fast \| loose" in printed
    assert len(list(tmp_path.glob("runs/sweep-p/*/*/seed-*"))) == 4
    assert [len(seeds) for seeds in records.read([tmp_path / "runs/sweep-p/two"]).values()] == [2]
    one = records.read([tmp_path / "runs/sweep-p/one"])  # some of whose runs the other table measured in its own way
    assert {len(run.evaluation["pass_at"]) for seeds in one.values() for run in seeds} == {2}
    file.write_text(PLAN.replace("0.1", "0.2"))
    assert "another --lr" in refused(sweep, "--plan", file)


@pytest.mark.parametrize(
    "before, after, named",
    [
        ("seeds", "seed", "seed"),
        ("seeds = 2", "seeds = 1000000000", "seeds"),
        ("[two]", "[two", "line 6"),
        ("--lr 0.1", "--lr", "fast | loose"),
        ("--lr 0.1", "--seed 3", "--seed"),
        ("minutes", "hours", "hours"),
        ("--episodes 3", "--episodes 0", "--episodes"),
        ("--episodes 3", "--thinking", "--style choose"),
        ("fast | loose", "Plain", "Plain"),
        ('again = "--lr 0.1"', "again = 1", "variants"),
    ],
)
def test_a_bad_plan_is_refused_before_any_run(refused, tmp_path, before, after, named):
    (tmp_path / "p.toml").write_text(PLAN.replace(before, after))
    assert named in refused(sweep, "--plan", "p.toml") and not (tmp_path / "runs").exists()


def report(x):
    figures = {"reward_by_episode": [0, 9], "reward_by_episode_ci": [None, None], "true_reflections": None}
    return figures | {"pass_at": [0, x], "pass_at_ci": [None, [x - 0.1, x + 0.1]]}


def test_the_reflection_test_gets_columns_only_where_it_ran():
    tested = report(0.5) | {"blanked": report(0.1), "swapped": report(0.1), "true_reflections": 0.8}
    assert rows(comparison.table({"a": [report(0.5)]}, (), [{}, {}]))[0][2:] == ["last", "sum", "pass"]
    header, _, plain, other = rows(comparison.table({"a": [report(0.5)], "b": [tested]}, (), [{}, {}]))
    assert header[-3:] == ["blanked", "swapped", "true"] and (plain[-1], other[-1]) == ("-", "0.800")


def test_a_lone_run_shows_its_own_error_and_stopping_at_success_compares_passes():
    stopping = [report(x) | {"stop_at_success": True} for x in (0.5, 0.7)]
    header, _, _, lone = rows(comparison.table({"a": stopping, "b": [report(0.2)]}, (), [{}, {}]))
    assert header[2:] == ["pass", "difference"] and lone[2:] == ["0.200 [0.100, 0.300]", "-0.400"]


def test_a_killed_sweep_goes_on(call, tmp_path):
    flags = ["--vary", "rescale", "on", "off", "--seeds", "1", "--jobs", "2", "--", *SMALL, "--steps", "40"]
    words = [sys.executable, ROOT / "sweep.py", "--out", tmp_path / "s", *flags, "--save-minutes", "0"]
    with subprocess.Popen(words, start_new_session=True) as process:
        while sum(log.read_text().count("\n") for log in tmp_path.glob("s/*/*/*/metrics.jsonl")) < 5:
            assert process.poll() is None
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGKILL)
    done = subprocess.run(words, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "0 of 2 results" in done.stderr and len(rows(done.stdout)) == 4
    for run in tmp_path.glob("s/*/*/*"):
        assert [row["step"] for row in outcome(run)[0]] == list(range(1, 41))


def test_the_evidence_plan_is_valid(tmp_path):
    tables = plan.lay_out(plan.read(ROOT / "experiments/evidence.toml"), tmp_path)
    assert {"poker", "probe"} <= tables.keys() and len(tables["poker"]["MAGE"]) == 3


def test_variants_that_meet_different_tests_get_no_difference(call, tmp_path):
    printed = call(sweep, "--vary", "pop-size", 2, 3, "--seeds", 1, "--out", "s", "--", *SMALL, "--steps", 0)
    assert rows(printed)[-1][3] == "none: another pool"
    variants = '{ 2 = "--pop-size 2", 3 = "--pop-size 3" }'
    (tmp_path / "p.toml").write_text(f'[pop-size]\neval = "--pop-size 3"\nvariants = {variants}')
    printed = call(sweep, "--plan", "p.toml", "--seeds", 1, "--out", "s", "--", *SMALL, "--steps", 0)
    assert rows(printed)[-1][3] == "+0.000"


def test_ctrl_c_during_a_runs_last_save_stops_the_sweep(call, tmp_path, monkeypatch):
    save = torch.save

    def interrupted(state, file):
        if state["step"] == 1:
            signal.raise_signal(signal.SIGTERM)
        save(state, file)

    monkeypatch.setattr(torch, "save", interrupted)
    with pytest.raises(SystemExit, match="130"):
        call(sweep, "--vary", "lr", 0, 0.1, "--out", "s", "--", *SMALL, "--steps", 1)
    assert [torch.load(file)["step"] for file in tmp_path.glob("s/*/*/*/state.pt")] == [1]
