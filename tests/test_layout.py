"""A handful of files, imports that run one way, and extensions that take a function and a name."""

import ast
import json
import re
import shutil
import subprocess
import sys
from graphlib import TopologicalSorter

import pytest
from conftest import QUICK, ROOT

PAGE = (ROOT / "docs/hacking.md").read_text()
ORDER = PAGE.rpartition("\n\n")[2].split()
SOURCES = [file for part in ORDER for file in (*ROOT.glob(f"{part}.py"), *ROOT.glob(f"{part}/*.py"))]


def imported(file):
    """Our files that it imports, in functions and under TYPE_CHECKING too."""
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            assert not [alias for alias in node.names if alias.name.partition(".")[0] in (*ORDER, "nanomage")]
        elif isinstance(node, ast.ImportFrom):
            parts = (node.module or "").split(".")
            if node.level or parts[0] in (*ORDER, "nanomage"):
                base = (file.parents[node.level - 1] if node.level else ROOT).joinpath(*parts[parts[0] == "nanomage" :])
                for alias in node.names:
                    candidates = [base / f"{alias.name}.py", base / "__init__.py", base.with_suffix(".py")]
                    yield next(each for each in candidates if each.is_file())


def part_of(file):
    return file.relative_to(ROOT).parts[0].removesuffix(".py")


def test_imports_run_one_way():
    graph = {file: set(imported(file)) for file in SOURCES}
    assert len(list(TopologicalSorter(graph).static_order())) == len(SOURCES) > 50  # it raises on a circle
    for file, needs in graph.items():
        parts = set(map(part_of, needs))
        assert parts <= set(ORDER[: ORDER.index(part_of(file)) + 1]), file
        only = {
            "engine": {"errors", "model", "engine"},
            "games": {"envs"},
            "advantage": {"errors", "config", "rollout"},
        }
        assert parts <= only.get(part_of(file), parts), file


def test_there_are_a_handful_of_files():
    top = {file.stem for file in ROOT.glob("*.py")}
    assert len(top) <= 17 and top <= set(ORDER)


@pytest.mark.parametrize(
    "before, after, file, flags, function",
    re.findall(r"```diff\n# config.py\n-(.*?)\n(\+.*?)\n```\n```python\n# (\S+), for (.*?)\n(.*?)```", PAGE, re.DOTALL),
    ids=["return", "estimator", "memory", "loss"],
)
def test_a_recipe_works_in_every_command(tmp_path, before, after, file, flags, function):
    fork = tmp_path / "my-fork"
    for source in SOURCES:
        (fork / source.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, fork / source.relative_to(ROOT))
    config = (fork / "config.py").read_text()
    assert config.count(before) == 1
    (fork / "config.py").write_text(config.replace(before, re.sub(r"^\+", "", after, flags=re.MULTILINE)))
    (fork / file).write_text(f"{(fork / file).read_text()}\n\n{function}")

    (fork / "p.toml").write_text(f'[x]\nvariants = {{ stock = "", mine = "{flags}" }}')
    commands = [
        ["sweep", "--plan", "p.toml", "--seeds", "1", "--out", "s", "--", *QUICK, "--steps", "1"],
        ["train", "--resume", "s/x/mine/seed-0", "--steps", "2"],
        ["report", "s"],
        ["eval", "--run", "s/x/mine/seed-0", "--json"],
    ]
    code = f"import runpy; run = runpy.run_path('__main__.py')['run']; [run(x[0], x[1:]) for x in {commands}]"
    done = subprocess.run([sys.executable, "-c", code], cwd=fork, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "mine" in done.stdout and "At step 2" in done.stdout
    assert "changed" not in json.loads(done.stdout.splitlines()[-1])
    stock, mine = (
        (fork / f"s/x/{name}/seed-0/metrics.jsonl").read_text().splitlines()[0] for name in ("stock", "mine")
    )
    assert json.loads(stock)["grad_norm"] != json.loads(mine)["grad_norm"]
    assert flags.split()[1] in (page := (fork / "s/report.html").read_text("utf-8")) and "lacks" not in page
