"""The report and TensorBoard: what they show, and that a model's text stays text."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from xml.etree import ElementTree

import pytest
from conftest import QUICK, command
from matplotlib.figure import Figure
from test_runs import lines

from nanomage import eval as evaluation
from nanomage import report, train
from nanomage.analysis import charts, records, stories
from nanomage.analysis import page as page_parts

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
    """The words in each section's charts, by its title; and in each panel, by its caption."""
    words = defaultdict(str)
    for caption, title, svg in re.findall(r'<figcaption>([^<]*)</figcaption><img alt="(.*?)" src="[^,]*,(.*?)">', page):
        for key in (title, caption):
            words[key] += " ".join(ElementTree.fromstring(base64.b64decode(svg)).itertext())
    return dict(words)


def cells(page, heading):
    """Of the first table under a heading."""
    rows = page.partition(f">{heading}</h")[2].partition("</table>")[0].split("<tr>")[1:]
    return [re.findall("<t[dh]>(.*?)</t[dh]>", row) for row in rows]


def page_of(call, tmp_path, *folders):
    call(report, *folders, "--out", "page.html")
    return (tmp_path / "page.html").read_text("utf-8")


def test_training_writes_a_whole_report(tmp_path):
    flags = ["--steps", 2, "--learners", 2, "--select-every", 1, "--out", tmp_path / "run"]
    assert "report.html" in command("train.py", *QUICK, *flags).stdout
    page, measured = (
        (tmp_path / "run/report.html").read_text("utf-8"),
        json.loads((tmp_path / "run/eval.json").read_text()),
    )
    opening = page.partition("</h1>")[2].partition("<h2>")[0]
    assert f"averages {measured['reward_by_episode'][-1]:+.3f} chips in the last of 3" in opening
    assert all(
        words in opening for words in ("Before this run", "beat +0.208", "possible is +0.542", "replays the same deal")
    )
    assert all(word in figures(page)["Reward over training"] for word in ("memoryless 0.208", "optimal 0.542"))
    assert page.count("Before training") == page.count("After 2 steps</h3>") == 3

    bests = {row[0]: row[-1] for row in cells(page, "By opponent")}
    assert (bests["conservative"], bests["folder"], bests["the whole pool"]) == ("+0.333", "+1.000", "+0.542")
    assert bests["held out: nash"] != "-" and len(cells(page, "Do the reflections matter?")) == 4
    assert measured["reflections"]["folder"][0][0] in dict(cells(page, "What it tells itself"))["folder"]

    group = lines(tmp_path / "run/transcripts.jsonl")[1]["group"]
    shown = re.findall(r'<b class="\w*">(.*?)</b>', page)
    assert list(map(float, shown)) == [round(turn["advantage"], 2) for meta in group for turn in meta["turns"]]
    assert len(group) > 1 and any(map(float, shown))
    for row, logged in zip(cells(page, "Learners")[1:], lines(tmp_path / "run/metrics.jsonl"), strict=True):
        assert (
            row[2] == {(0, 1): "", (0, 0): "1 became a copy of 0", (1, 1): "0 became a copy of 1"}[*logged["parents"]]
        )
    assert not re.findall(r'(?:src|href)="(?!data:)', page)


def test_each_quote_is_marked_in_its_episode():
    assert stories.marked(" a<b, c. d.", " d. ... a<b, c.") == " <mark>a&lt;b, c.</mark> <mark>d.</mark>"
    assert re.sub("</?mark>", "", stories.marked(" a b c.", " a b ... b c. ... b")) == " a b c."
    assert stories.marked(" a b.", " something else") == " a b."


def test_each_panel_has_its_own_yardsticks(call, tmp_path):
    call(train, *QUICK, "--preset", "grpo", "--steps", 1, "--out", "run")
    drawn = figures(page_of(call, tmp_path, "run"))
    assert "optimal 0.208" in drawn["Reward over training"] and "optimal 0.542" in drawn["evaluation"]
    assert "optimal 0.341" in drawn["evaluation, held out"] and "late in training" not in drawn


def test_only_what_applies_is_shown(call, tmp_path):
    call(train, *QUICK, "--env", "probe", "--preset", "react", "--out", "run")
    page = page_of(call, tmp_path, "run")
    assert "With no training" in page and "A task of the class" in page
    assert not [x for x in ("Against", "over training", "Brackets", "reflections matter", "same deal") if x in page]


def test_hands_after_a_switch_are_not_credited_to_the_first_opponent(call, tmp_path):
    call(train, *QUICK, "--switch-at", 2, "--pop-size", 2, "--steps", 1, "--memory", "none", "--out", "run")
    page = page_of(call, tmp_path, "run")
    assert "Episode 1, before any switch" in page and cells(page, "By opponent")[1][0] == "conservative, then another"
    assert "Against conservative, and aggressive from episode 2" in page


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


def test_runs_are_grouped_by_all_but_their_seed_and_compared_seed_by_seed(call, tmp_path):
    other = ["--preset", "lamer", "--lr", 0.01]
    for name, flags in dict(a=[], b=["--seed", 1], c=other, d=[*other, "--seed", 1]).items():
        call(train, *QUICK, "--steps", 1, "--memory", "none", *flags, "--out", f"all/{name}")
    page = page_of(call, tmp_path, "all")
    a, b, c, d = (json.loads((tmp_path / f"all/{x}/eval.json").read_text())["reward_by_episode"][-1] for x in "abcd")
    _, first, second = cells(page, "Side by side")
    assert first[0] == "no --preset --returns differential --lr 0.001" and "A band spans the seeds" in page
    assert second[2].startswith(f"{(c - a + d - b) / 2:+.3f}") and second[3] == f"0:&nbsp;{c:+.3f}<br>1:&nbsp;{d:+.3f}"
    assert [row[0] for row in cells(page, "The flags that differ")[1:]] == ["--preset", "--returns", "--lr"]

    against = json.loads(call(evaluation, "--run", "all/a", "--opponents", "folder", "--json"))["reward_by_episode"][-1]
    after = page_of(call, tmp_path, "all")
    assert cells(after, "Side by side") == cells(page, "Side by side")
    assert f"{against:+.3f} (1 of 2 seeds)" in after.partition("With --opponents folder.")[2]

    call(train, *QUICK, "--steps", 0, "--memory", "none", "--pop-size", 2, "--out", "e")
    assert cells(page_of(call, tmp_path, "all/a", "e"), "Side by side")[2][2] == "none: another test"


def test_an_evaluation_of_an_old_checkpoint_is_not_taken_for_the_latest(call, tmp_path):
    call(train, *QUICK, "--steps", 1, "--out", "run")
    [row] = lines(tmp_path / "run/metrics.jsonl")
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write(json.dumps(row | {"step": 2}) + "\n")
    call(evaluation, "--run", "run")
    page = page_of(call, tmp_path, "run")
    assert "has not been evaluated there" in page and "those of step 1" in page and "goes on to step 2" in page


def test_a_repeated_seed_is_another_line(call, tmp_path):
    for seed in (0, 1):
        call(train, *QUICK, "--steps", 0, "--memory", "none", "--seed", seed, "--out", f"before/x/seed-{seed}")
    shutil.copytree(tmp_path / "before", tmp_path / "edited")
    variants = records.read([tmp_path / "before", tmp_path / "edited"])
    assert {label: len(seeds) for label, seeds in variants.items()} == {"before/x": 2, "edited/x": 2}
    for name in "ab":
        shutil.copytree(tmp_path / "before/x/seed-0", tmp_path / name)
    assert list(records.read([tmp_path / "a", tmp_path / "b"])) == ["a", "b"]


def test_a_line_is_the_mean_and_a_band_the_range_of_the_seeds():
    ax = Figure().add_subplot()
    charts.draw(ax, [[1, None, 5, 7], [3, None, 1]], "", color="red")
    assert ax.lines[0].get_xydata().tolist() == [[1, 2], [3, 3], [4, 7]]
    assert {tuple(x) for x in ax.collections[0].get_paths()[0].vertices} == {(1, 1), (1, 3), (3, 1), (3, 5), (4, 7)}


@pytest.fixture
def nasty_page(call, tmp_path):
    call(train, *QUICK, "--steps", 1, "--pop-size", 1, "--out", "run")
    [meta] = lines(tmp_path / "run/transcripts.jsonl")
    for each in meta["group"]:
        each.update(logs=[NASTY] * 3, lessons=[NASTY[:30]] * 2)
        for turn in each["turns"]:
            turn.update(reply=NASTY)
    (tmp_path / "run/transcripts.jsonl").write_text(json.dumps(meta) + "\n")
    for file in (tmp_path / "run").rglob("*.json*"):
        file.write_text(file.read_text().replace('"conservative"', json.dumps(NASTY)).replace('"chips"', '"<b>$^$"'))
    call(report, "run")
    return tmp_path / "run/report.html"


def test_model_text_stays_text(nasty_page):
    page = nasty_page.read_text("utf-8")
    assert "&lt;script&gt;" in page and "<script" not in page and "<img src=x" not in page and "\x1b" not in page
    assert "<b>$^$" in figures(page)["Reward over training"]


PROBE = """
const frame = document.querySelector("iframe");
frame.onload = () => {
  const page = frame.contentDocument, images = [...page.images];
  const tables = [...page.querySelectorAll("table")].filter(table => !table.closest("details"));
  const edges = tables.map(table => table.getBoundingClientRect().right);
  document.title = JSON.stringify({
    title: page.title,
    images: images.filter(image => image.naturalWidth > 0).length / images.length,
    chart_text: Math.min(...images.map(image => image.width / image.naturalWidth)) * 10 * 4 / 3,
    overflow: Math.max(page.documentElement.scrollWidth, ...edges) - frame.clientWidth,
    mark: getComputedStyle(page.querySelector("mark")).textDecorationLine,
  });
};
"""


@pytest.mark.skipif(not CHROMIUM, reason="no chromium")
@pytest.mark.parametrize("width", [1200, 680, 390], ids=["desktop", "paper", "phone"])
def test_in_a_browser_it_fits_every_chart_loads_and_nothing_runs(nasty_page, tmp_path, width):
    """Without its content policy, so that the escaping alone is tested. A frame gives it its width."""
    html = nasty_page.read_text("utf-8").replace(page_parts.POLICY, "")
    nasty_page.write_text(html.replace("@media print", "@media all") if width == 680 else html, "utf-8")
    (outer := tmp_path / "outer.html").write_text(
        f'<iframe width={width} src="run/report.html"></iframe><script>{PROBE}</script>'
    )
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update"
    flags += " --allow-file-access-from-files" + " --no-sandbox" * (sys.platform == "linux" and os.geteuid() == 0)
    words = [CHROMIUM, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", outer.as_uri()]
    seen = json.loads(re.search("<title>(.*?)</title>", subprocess.check_output(words, text=True, timeout=120))[1])
    assert (seen["title"], seen["images"], seen["mark"]) == ("run", 1, "underline")
    assert seen["chart_text"] >= 9 and seen["overflow"] <= 0


def test_bad_input(call, refused, tmp_path):
    call(train, *QUICK, "--steps", 1, "--out", "run")
    assert "run folder" in refused(report) and "not a run folder" in refused(report, "nowhere")
    (tmp_path / "folder.html").mkdir()
    assert all("--out" in refused(report, "run", "--out", out) for out in ("run/metrics.jsonl", "folder.html"))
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
