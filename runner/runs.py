"""The run folder. A kill at any moment leaves the last whole checkpoint in place.

config.json         every argument, and the format's version
inputs.json         what the run depends on outside this folder
metrics.jsonl       a line per step
transcripts.jsonl   a sampled meta-episode per step
model/, adapter/    for transformers and for peft
state.pt            all that resuming needs, in one file so that one rename replaces it
eval.json           the last evaluation
evaluations/        every one, by its step and by eval.py's flags
report.html         the page that report.py writes
"""

import json
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, get_args

from filelock import FileLock, Timeout

from ..config import Settings, Values
from ..errors import UserError, note, require
from . import cli, formats

MODEL_LIST = ".model-files"
LOGS = ("metrics.jsonl", "transcripts.jsonl")


def check_unused(folder: Path) -> None:
    used = folder.exists() and (folder.is_file() or any(folder.iterdir()))
    require(not used, f"--out {folder} is not empty: choose another folder, or continue a run there with --resume")


def is_run(folder: Path) -> bool:
    return (folder / "config.json").is_file() and (folder / "metrics.jsonl").is_file()


def has_model(folder: Path) -> bool:
    """With all the files that it was written with."""
    listed = (folder / MODEL_LIST).read_text("utf-8").splitlines() if (folder / MODEL_LIST).exists() else []
    return all((folder / "model" / name).exists() for name in ("model.safetensors", "config.json", *listed))


def check_has_model(folder: Path) -> None:
    """Or a state to rebuild it from."""
    if not has_model(folder) and not (folder / "state.pt").exists():
        require(
            not whole_lines(folder / LOGS[0]),
            f"{folder} has lost its state.pt and some or all of its model: restore either",
        )
        raise UserError(f"{folder} has no saved model yet: train it with --resume {folder}")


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
        files = sorted(file for file in draft.rglob("*") if file.is_file()) if draft.is_dir() else [draft]
        for file in files:
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
        if draft.is_dir() and path.is_dir():
            for file in files:
                file.replace(path / file.relative_to(draft))
        else:
            draft.replace(path)
    finally:
        discard()


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, in which a number that is not finite becomes null."""
    loose = json.dumps(value, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))  # numpy's, or a path
    return json.dumps(json.loads(loose, parse_constant=lambda _: None), indent=indent)


def parsed(text: bytes, path: Path) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    formats.check(record := parsed(path.read_bytes(), path), path)
    return record


def write_json(path: Path, value: Any) -> None:
    replace(path, lambda draft: draft.write_text(to_json(value, indent=2) + "\n"))


def append(path: Path, value: Any) -> None:
    with path.open("a") as file:
        file.write(to_json(value) + "\n")


def read_log(path: Path) -> list[Any]:
    return [parsed(line, path) for line in whole_lines(path)]


def minutes(metrics: list[dict[str, Any]]) -> float:
    return sum(row["seconds"] for row in metrics) / 60


def whole_lines(path: Path) -> list[bytes]:
    """A run that is still going may have written half of its last line."""
    return path.read_bytes().split(b"\n")[:-1] if path.exists() else []


def write_evaluation(folder: Path, report: dict[str, Any], by_training: bool) -> None:
    """Each step and set of flags has its own file, and training's are never eval.py's. eval.json is a copy."""
    whose = "training" if by_training else f"{zlib.crc32(report['flags'].encode()):08x}"
    (folder / "evaluations").mkdir(exist_ok=True)
    with FileLock(folder / "evaluations/.lock"):  # training may be writing one too
        write_json(folder / "evaluations" / f"step-{report['step']}-{whose}.json", report)
        steps = map(int, re.findall(r"step-(\d+)-training", " ".join(os.listdir(folder / "evaluations"))))
        if by_training or (report["step"] >= max(steps, default=0) and not report.get("changed")):
            write_json(folder / "eval.json", report)


def read_evaluations(folder: Path) -> dict[str, dict[str, Any]]:
    """The latest under each set of flags. Training's has no flags, and wins a tie."""
    files = [*folder.glob("eval.json"), *sorted(folder.glob("evaluations/*.json"))]
    reports = [read_json(file) for file in files]
    for file, report in zip(files, reports, strict=True):
        formats.check_evaluation(report, file)
    return {report["flags"]: report for report in sorted(reports, key=lambda report: report["step"])}


def untrained_evaluation(folder: Path) -> dict[str, Any]:
    """Training's own, from before its first step, if it made one."""
    if not (file := folder / "evaluations/step-0-training.json").exists():
        return {}
    formats.check_evaluation(report := read_json(file), file)
    return report


def write_config(folder: Path, settings: Settings) -> None:
    write_json(folder / "config.json", {"format": formats.FORMAT} | settings.flat() | {"out": folder, "resume": None})


def read_settings(folder: Path) -> tuple[Values, Values]:
    """All of a run's settings; and apart from them, any flag or choice that a fork of nanomage has added."""
    path = folder / "config.json"
    require(path.is_file(), f"{folder} is not a run folder: it has no config.json")
    saved = read_json(path)
    require("format" in saved, f"{folder} is not a run folder: for a model, use --model")
    formats.check(saved, path, format=int)
    version, hints = saved.pop("format"), cli.hints(Settings)
    newest = formats.FORMAT
    require(1 <= version <= newest, f"{folder} has format {version}, and this nanomage reads 1 to {newest}: upgrade it")
    unknown = {name: x for name, x in saved.items() if name not in hints or is_new_choice(x, hints[name])}
    known = Settings.of({}).flat() | cli.typed(
        Settings, {name: x for name, x in saved.items() if name not in unknown}, path
    )
    if version == 1:
        return formats.from_format_1(known), {name: x for name, x in unknown.items() if name not in formats.RETIRED}
    return known, unknown


def is_new_choice(value: Any, hint: Any) -> bool:
    choices = [x for part in get_args(hint) for x in (part, *get_args(part)) if isinstance(x, str)]
    return bool(choices) and isinstance(value, str) and value not in choices


def named(settings: Values) -> str:
    return ", ".join(f"{cli.flag(name)} {to_json(value)}" for name, value in settings.items())


def file_evaluation(run: Path, report: dict[str, Any], changed: list[str]) -> dict[str, Any]:
    """The report with what the run folder knows of its weights, written there."""
    if changed:  # so that it is never taken for training's
        report |= {"flags": "; ".join(filter(None, [report["flags"], *changed])), "changed": changed}
    if (logged := len(whole_lines(run / LOGS[0]))) > report["step"]:
        report["logged_steps"] = logged
    with suppress(UserError):  # a damaged evaluation is no reason not to make a new one
        chosen = read_evaluations(run).get("", {})
        if "learner" in chosen and chosen["step"] == report["step"]:
            report |= {"learner": chosen["learner"], "validation": chosen["validation"]}
    try:
        write_evaluation(run, report, by_training=False)
    except OSError as error:  # someone else's run can still be measured
        note(f"eval.json was not updated: {error}")
    return report
