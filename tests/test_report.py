"""The report and TensorBoard: what they show, and that a model's text stays text."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from conftest import QUICK, command
from matplotlib.figure import Figure
from test_runs import lines

from nanomage import eval as evaluation
from nanomage import report, train
from nanomage.analysis import charts, records

NASTY = "<script>document.title='ran'</script></pre><img src=x onerror=\"document.title='ran'\">$\\bad{$\x1b[2J"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


@pytest.fixture
def call(call, monkeypatch):
    """Training writes no page, and report.py does."""

    def run(script, *flags):
        monkeypatch.setattr("nanomage.report.available", lambda: script is report)
        return call(script, *flags)

    return run


def figures(page):
    """The words in each chart, by its title."""
    found = re.findall(r'<img alt="(.*?)" src="data:image/svg\+xml;base64,(.*?)">', page)
    return {title: " ".join(ElementTree.fromstring(base64.b64decode(svg)).itertext()) for title, svg in found}


def test_training_writes_a_whole_report(tmp_path):
    flags = ["--steps", 2, "--learners", 2, "--select-every", 1, "--out", tmp_path / "run"]
    assert "report.html" in command("train.py", *QUICK, *flags).stdout
    page = (tmp_path / "run/report.html").read_text("utf-8")
    drawn = figures(page)
    assert list(drawn) == ["Reward over training", "Within a meta-episode", "Opponents", "Training health", "Learners"]
    assert all(word in drawn["Reward over training"] for word in ("episode 3", "memoryless 0.208", "optimal 0.542"))
    assert "held out: nash" in page and "Step 1," in page and "Step 2," in page and "learner 1" in drawn["Learners"]
    turn = lines(tmp_path / "run/transcripts.jsonl")[-1]["turns"][-1]
    assert f"{turn['reply']}</mark></pre></td><td>{turn['advantage']:+.2f}" in page
    assert not re.findall(r'(?:src|href)="(?!data:)', page)


def test_a_run_that_is_still_going_or_was_measured_on_another_pool(call, tmp_path):
    call(train, *QUICK, "--steps", 0, "--out", "run")
    (tmp_path / "run/eval.json").unlink()
    shutil.rmtree(tmp_path / "run/evaluations")
    call(report, "run")
    call(train, "--resume", "run", "--steps", 1)
    call(evaluation, "--run", "run", "--opponents", "folder")
    for name in ("metrics", "transcripts"):
        with (tmp_path / f"run/{name}.jsonl").open("a") as file:
            file.write('{"step": 2, "rew')
    call(report, "run")
    assert "optimal 0.542" in figures((tmp_path / "run/report.html").read_text("utf-8"))["Reward over training"]


def test_runs_are_grouped_by_all_but_their_seed(call, tmp_path):
    for name, flags in dict(a=[], b=["--seed", 1], c=["--episodes", 2, "--stop-at-success"]).items():
        call(train, *QUICK, "--steps", 1, "--memory", "none", *flags, "--out", f"all/{name}")
    call(report, "all/a", "all/b", "all/c")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert re.search("--episodes 3[^<]*</td><td>2</td>", page) and "A band spans the seeds" in page
    assert "optimal 0.542 for --episodes 3" in figures(page)["Reward over training"]
    call(report, "all")
    assert figures((tmp_path / "all/report.html").read_text("utf-8")).keys() == figures(page).keys()


def summary(call, tmp_path, *folders):
    """The cells of the page's first table, and the page."""
    call(report, *folders, "--out", "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    return [re.findall("<t[dh]>(.*?)</t[dh]>", row) for row in page.partition("</table>")[0].split("<tr>")[1:]], page


def test_evaluations_under_other_flags_are_kept_apart(call, tmp_path):
    for seed in (0, 1):
        call(train, *QUICK, "--steps", 1, "--memory", "none", "--seed", seed, "--out", seed)
    before, _ = summary(call, tmp_path, 0, 1)
    against = json.loads(call(evaluation, "--run", 0, "--opponents", "folder", "--json"))["reward_by_episode"][-1]
    after, page = summary(call, tmp_path, 0, 1)
    assert after == before and f"{against:+.3f} (1 of 2 seeds)" in page.partition("With --opponents folder.")[2]


def test_an_evaluation_of_an_old_checkpoint_is_not_taken_for_the_latest(call, tmp_path):
    call(train, *QUICK, "--steps", 1, "--out", "run")
    [row] = lines(tmp_path / "run/metrics.jsonl")
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write(json.dumps(row | {"step": 2}) + "\n")
    call(evaluation, "--run", "run")
    cells, page = summary(call, tmp_path, "run")
    assert cells[1][-1] == "-" and "those of step 1" in page and "goes on to step 2" in page


def test_a_repeated_seed_is_another_line(call, tmp_path):
    for seed in (0, 1):
        call(train, *QUICK, "--steps", 0, "--memory", "none", "--seed", seed, "--out", f"before/x/seed-{seed}")
    shutil.copytree(tmp_path / "before", tmp_path / "edited")
    cells, _ = summary(call, tmp_path, "before", "edited")
    assert [row[:2] for row in cells[1:]] == [["before/x", "2"], ["edited/x", "2"]]
    for name in "ab":
        shutil.copytree(tmp_path / "before/x/seed-0", tmp_path / name)
    assert list(records.read([tmp_path / "a", tmp_path / "b"])) == ["a", "b"]


def test_a_meta_episode_with_no_turns():
    assert "Rewards: +10" in report.transcript({"step": 1, "opponent": "self", "rewards": [10], "turns": []})


def test_a_line_is_the_mean_and_a_band_the_range_of_the_seeds():
    ax = Figure().add_subplot()
    charts.draw(ax, [[1, None, 5, 7], [3, None, 1]], "", color="red")
    assert ax.lines[0].get_xydata().tolist() == [[1, 2], [3, 3], [4, 7]]
    assert {tuple(x) for x in ax.collections[0].get_paths()[0].vertices} == {(1, 1), (1, 3), (3, 1), (3, 5), (4, 7)}


@pytest.fixture
def nasty_page(call, tmp_path):
    call(train, *QUICK, "--steps", 1, "--pop-size", 1, "--out", "run")
    [meta] = lines(tmp_path / "run/transcripts.jsonl")
    for turn in meta["turns"]:
        turn.update(prompt=NASTY, reply=NASTY)
    (tmp_path / "run/transcripts.jsonl").write_text(json.dumps(meta) + "\n")
    for file in (tmp_path / "run").rglob("*.json*"):
        file.write_text(file.read_text().replace('"conservative"', json.dumps(NASTY)).replace('"chips"', '"<b>$^$"'))
    call(report, "run")
    return tmp_path / "run/report.html"


def test_model_text_stays_text(nasty_page):
    page = nasty_page.read_text("utf-8")
    assert "&lt;script&gt;" in page and "<script" not in page and "<img src=x" not in page and "\x1b" not in page
    assert "<b>$^$" in figures(page)["Reward over training"]


@pytest.mark.skipif(not CHROMIUM, reason="no chromium")
def test_in_a_browser_every_chart_loads_and_nothing_runs(nasty_page, tmp_path):
    """Without its content policy, so that the escaping alone is tested and a probe may run."""
    probe = "onload = () => document.title += ':' + [...document.images].map(image => image.naturalWidth > 0)"
    nasty_page.write_text(
        nasty_page.read_text("utf-8").replace(report.POLICY, "") + f"<script>{probe}</script>", "utf-8"
    )
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update"
    flags += " --no-sandbox" * (sys.platform == "linux" and os.geteuid() == 0)
    words = [CHROMIUM, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", nasty_page.as_uri()]
    assert "<title>run:true,true,true,true</title>" in subprocess.check_output(words, text=True, timeout=120)


def test_bad_input(call, refused, tmp_path):
    call(train, *QUICK, "--steps", 1, "--out", "run")
    assert "run folder" in refused(report) and "not a run folder" in refused(report, "nowhere")
    assert "--out" in refused(report, "run", "--out", "run/metrics.jsonl")
    assert lines(tmp_path / "run/metrics.jsonl")[0]["step"] == 1


def test_tensorboard_has_each_step_once_after_a_resume(call, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    call(train, *QUICK, "--steps", 1, "--out", "run")
    for steps in (2, 3):
        call(train, "--resume", "run", "--steps", steps, "--tensorboard")
    events, rows = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload(), lines(tmp_path / "run/metrics.jsonl")
    last = events.Scalars("reward_by_episode/3")
    assert [event.step for event in last] == [1, 2, 3]
    assert [event.value for event in last] == pytest.approx([row["reward_by_episode"][2] for row in rows])
