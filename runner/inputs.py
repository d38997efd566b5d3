"""What a run depends on outside its folder, by content: a game's file, levels, data, a base model, saved opponents.

Resuming refuses a change, and an evaluation reports it. A file may move, since its path is no part of its digest.
"""

from __future__ import annotations

import ast
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import envs
import runs
from config import VERSION, Args
from errors import UserError

Inputs = dict[str, dict[str, Any]]  # by flag, or by a saved opponent's name: its `source` and its `sha256`
OURS = Path(__file__).parent.parent
# The files of a model's folder that bear on what it computes.
MODEL_FILES = (
    "model*.safetensors",
    "*config.json",
    "tokenizer.json",
    "chat_template.jinja",
    "vocab.json",
    "merges.txt",
)


def digest(files: Iterable[Path]) -> str:
    total = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()


def with_neighbours(game: Path) -> list[Path]:
    """A game's file, and those beside it that it imports."""
    files = [game]
    for file in files:
        for node in ast.walk(ast.parse(file.read_bytes())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            names += [node.module] if isinstance(node, ast.ImportFrom) and node.module else []
            for name in names if game.parent != OURS else ():
                stem = name.partition(".")[0]
                found = [*game.parent.glob(f"{stem}.py"), *sorted(game.parent.glob(f"{stem}/**/*.py"))]
                files += [each for each in found if each not in files]
    return files


def files_under(path: Path) -> list[Path]:
    """A file, or a folder's files, less hidden ones and any runs that are kept among them."""
    files = [path] if path.is_file() else []
    for parent, folders, names in os.walk(path):
        kept = [name for name in folders if not name.startswith((".", "__")) and not runs.is_run(Path(parent, name))]
        folders[:] = sorted(kept)
        files += [Path(parent, name) for name in sorted(names) if not name.startswith(".")]
    return [file for file in files if file.is_file()]


def of_model(source: str, folder: Path) -> dict[str, Any]:
    """`folder` holds the files of `source`. The Hub's cache names it after its revision."""
    files = sorted({file for pattern in MODEL_FILES for file in folder.glob(pattern)})
    return {"source": source, "sha256": digest(files)} | ({} if Path(source).is_dir() else {"revision": folder.name})


def of_game(args: Args, game: envs.Game) -> Inputs:
    """All but the base model. The games that come with nanomage go by its version."""
    found: Inputs = {}
    if envs.is_file(args.env):
        found["--env"] = {"source": args.env, "sha256": digest(with_neighbours(Path(args.env)))}
    if args.levels:
        found["--levels"] = {"source": str(args.levels), "sha256": digest(files_under(args.levels))}
    if files := game.FILES or (files_under(args.data) if args.data else ()):
        found["--data"] = {"source": str(args.data or files[0].parent), "sha256": digest(files)}
    for name in (*args.opponents, *args.join):
        if name.startswith("run:"):
            found[name] = of_model(name[4:], Path(name[4:], "model"))
    return found


def recorded(run: Path) -> Inputs:
    """Nothing, for a run of format 1 that has not been resumed since."""
    if not (file := run / "inputs.json").exists():
        return {}
    inputs = runs.read_json(file).get("inputs")
    if isinstance(inputs, dict) and all(
        isinstance(x, dict) and {"source", "sha256"} <= x.keys() for x in inputs.values()
    ):
        return inputs
    raise UserError(f"{file} is damaged: restore it, or delete it if the run's inputs are as they were")


def record(run: Path, inputs: Inputs) -> None:
    runs.write_json(run / "inputs.json", {"nanomage": VERSION, "inputs": inputs})


def changes(then: Inputs, now: Inputs) -> list[str]:
    """The inputs that are not what they were, by name."""
    differing = [name for name in now if name in then and now[name]["sha256"] != then[name]["sha256"]]
    return [
        f"the opponent {name}" if name.startswith("run:") else f"{name} {now[name]['source']}" for name in differing
    ]


def check_unchanged(run: Path, then: Inputs, now: Inputs) -> None:
    if changed := changes(then, now):
        revision = then.get("--model", {}).get("revision") if changed[-1].startswith("--model") else None
        remedy = f"give --model a folder with its revision {revision}" if revision else "put back what it had"
        raise UserError(
            f"{' and '.join(changed)} changed since {run} was trained: {remedy}, "
            f"or start a new run with --model {run / 'model'}"
        )


def same_levels(run: Path, trained_on: Path | None, levels: Path) -> bool:
    """Whether these are the run's own levels, edited in place or moved."""
    known = recorded(run).get("--levels", {}).get("sha256")
    return levels == trained_on or digest(files_under(levels)) == known


def may_have_moved(run: Path, name: str, old: Any, new: Any) -> bool:
    """Whether a setting differs only in where its files lie. If their digest is not known, the old must be gone."""
    if name in ("opponents", "join"):
        pairs = [(a, b) for a, b in zip(old, new, strict=False) if a != b]
        return len(old) == len(new) and all(
            a.startswith("run:") and b.startswith("run:") and (a in recorded(run) or not Path(a[4:]).exists())
            for a, b in pairs
        )
    if name not in ("env", "levels", "data", "model") or not Path(new).is_absolute():
        return False
    return f"--{name}" in recorded(run) or (old is not None and Path(old).is_absolute() and not Path(old).exists())
