"""The run folder. A kill at any moment leaves the last whole checkpoint in place.

config.json         every argument, and the format's version
metrics.jsonl       a line per step
transcripts.jsonl   a sampled meta-episode per step
model/, adapter/    for transformers and for peft
state.pt            all that resuming needs, in one file so that one rename replaces it
eval.json           the last evaluation
evaluations/        the last one under each set of eval.py's flags
report.html         the page that report.py writes
"""

from __future__ import annotations

import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

import cli
from errors import UserError, require

FORMAT = 1
LOGS = ("metrics.jsonl", "transcripts.jsonl")


def check_unused(folder: Path) -> None:
    used = folder.exists() and (folder.is_file() or any(folder.iterdir()))
    require(not used, f"--out {folder} is not empty: choose another folder, or continue a run there with --resume")


def check_has_model(folder: Path) -> None:
    require((folder / "model").is_dir(), f"{folder} has no saved model yet: train it with --resume {folder}")


def is_part_of_run(path: Path) -> bool:
    return path.name in (*LOGS, "config.json", "eval.json", "state.pt") and (path.parent / "config.json").exists()


def create(out: Path | None, stem: str) -> Path:
    """Make `out`, or else the first free folder of runs/STEM-1, runs/STEM-2 and so on."""
    if out:
        out.mkdir(parents=True, exist_ok=True)
        check_unused(out)
        return out
    Path("runs").mkdir(exist_ok=True)
    for n in count(1):
        try:
            (folder := Path("runs") / f"{stem}-{n}").mkdir()
            break
        except FileExistsError:
            continue
    return folder


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the folder's only trainer. The system releases the lock if the process dies."""
    try:
        with FileLock(folder / ".lock", timeout=0):
            yield
    except Timeout:
        raise UserError(f"another process is training in {folder}: stop it first") from None


def replace(path: Path, write: Callable[[Path], object]) -> None:
    """Have `write` make a file or a folder beside `path`, then rename it into place.

    A folder that exists has its files replaced one by one: only its weights differ between saves.
    """
    draft = path.with_name(f".{path.name}.partial")

    def discard() -> None:
        shutil.rmtree(draft) if draft.is_dir() else draft.unlink(missing_ok=True)

    try:
        discard()
        write(draft)
        files = sorted(draft.iterdir()) if draft.is_dir() else [draft]
        for file in files:
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
        for old, new in [(file, path / file.name) for file in files] if path.is_dir() else [(draft, path)]:
            old.replace(new)
    finally:
        discard()


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, in which a number that is not finite becomes null."""
    return json.dumps(json.loads(json.dumps(value, default=str), parse_constant=lambda _: None), indent=indent)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error


def write_json(path: Path, value: Any) -> None:
    replace(path, lambda draft: draft.write_text(to_json(value, indent=2) + "\n"))


def append(path: Path, value: Any) -> None:
    with path.open("a") as file:
        file.write(to_json(value) + "\n")


def read_log(path: Path) -> list[Any]:
    return [json.loads(line) for line in whole_lines(path)]


def minutes(metrics: list[dict[str, Any]]) -> float:
    return sum(row["seconds"] for row in metrics) / 60


def whole_lines(path: Path) -> list[bytes]:
    """A run that is still going may have written half of its last line."""
    return path.read_bytes().split(b"\n")[:-1] if path.exists() else []


def write_evaluation(folder: Path, report: dict[str, Any]) -> None:
    (folder / "evaluations").mkdir(exist_ok=True)
    write_json(folder / "evaluations" / f"{zlib.crc32(to_json(report['flags']).encode()):08x}.json", report)
    write_json(folder / "eval.json", report)


def read_evaluations(folder: Path) -> dict[str, dict[str, Any]]:
    """By the flags that they were made with, of which training's has none. If one names no `step`, eval.py made it."""
    found = {}
    for file in [*folder.glob("eval.json"), *sorted(folder.glob("evaluations/*.json"))]:
        report = read_json(file)
        found[report.get("flags", "" if "step" in report else "unrecorded flags")] = report
    return found


def write_config(folder: Path, args: dict[str, Any]) -> None:
    write_json(folder / "config.json", {"format": FORMAT} | args | {"out": folder, "resume": None})


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    require(path.is_file(), f"{folder} is not a run folder: it has no config.json")
    config = read_json(path)
    require(isinstance(config, dict) and "format" in config, f"{folder} is not a run folder: for a model, use --model")
    version = config.pop("format")
    require(version == FORMAT, f"{folder} has format {version!r}, and this nanomage reads format {FORMAT}: upgrade it")
    return config


def read_settings(folder: Path, kind: type) -> dict[str, Any]:
    return cli.typed(kind, read_config(folder), folder / "config.json")
