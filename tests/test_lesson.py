"""docs/lesson.md against the code."""

import importlib
import re
from functools import reduce

import nbformat
import pytest
from conftest import ROOT
from nbclient import NotebookClient

from nanomage.examples import lesson

PAGE = (ROOT / "docs/lesson.md").read_text("utf-8")


def test_it_shows_what_the_step_gives_and_its_sums_are_right():
    stages = list(lesson.stages())
    assert not [stage for stage in stages if stage not in PAGE]
    sums = re.findall(r"^([a-z][\w ,]+?) {2,}([-+*/(). \d]+) = (\S+)$", PAGE, re.MULTILINE)
    assert len(sums) == 9
    for name, expression, value in sums:
        assert eval(expression) == pytest.approx(float(value), abs=5e-5)
        assert name in ("actions", "reflections") or value in stages[3] + stages[5]


def test_the_functions_that_it_names_exist():
    names = [name.split(".") for name in re.findall(r"`(\w+(?:\.\w+)+)`", PAGE) if not name.endswith(".py")]
    assert len(names) > 10
    for module, *path in names:
        assert callable(
            reduce(
                getattr,
                path,
                importlib.import_module(
                    f"nanomage.{module}" if (ROOT / f"{module}.py").exists() else f"nanomage.engine.{module}"
                ),
            )
        )


def test_each_exercise_edits_a_line_that_is_there():
    edits = re.findall(r"```diff\n# (.*)\n-(.*)\n\+(.*)\n", PAGE)
    assert len(edits) == 5
    for file, before, after in edits:
        source = (ROOT / file).read_text("utf-8")
        assert source.count(before) == 1
        compile(source.replace(before, after), file, "exec")


def test_the_notebook_runs_and_draws_its_curve(tmp_path, monkeypatch):
    (tmp_path / "nanomage").symlink_to(ROOT)  # so that it finds this checkout, and installs nothing
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    source = (ROOT / "examples/class.ipynb").read_text("utf-8")
    assert source.count("STEPS = 70") == 1
    notebook = nbformat.reads(source.replace("STEPS = 70", "STEPS = 2"), 4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    shown = str([cell.get("outputs") for cell in notebook.cells])
    assert shown.count("data:image/svg+xml") == 2 and "paid for wins" in shown and "Traceback" not in shown
