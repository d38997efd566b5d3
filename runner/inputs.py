"""What a run depends on outside its folder, by content: a game's file, levels, data, a base model, saved opponents.

Resuming refuses a change, and an evaluation reports it. A file may move, since its path is no part of its digest.
"""

import hashlib
import os
import zlib
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

from .. import __version__, envs
from ..config import Settings
from ..errors import UserError, note
from . import formats, loading, opponents, runs

Inputs = dict[str, dict[str, Any]]  # by flag, or by a saved opponent's name: its `source` and its `sha256`
# The files of a model's folder that bear on what it computes.
MODEL_FILES = "model*.safetensors *config.json tokenizer.json chat_template.jinja vocab.json merges.txt"


def digest(files: Iterable[Path]) -> str:
    total = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()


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
    files = sorted({file for pattern in MODEL_FILES.split() for file in folder.glob(pattern)})
    return {"source": source, "sha256": digest(files)} | ({} if Path(source).is_dir() else {"revision": folder.name})


def of_game(settings: Settings, game: envs.Game) -> Inputs:
    """All but the base model. The games that come with nanomage go by its version."""
    found: Inputs = {}
    env, levels, data = settings.game.env, settings.game.levels, settings.game.data
    if sources := [Path(game) for game in loading.games_in(env) if loading.is_file(game)]:
        found["--env"] = {"source": env, "sha256": digest(chain(*map(loading.with_neighbours, sources)))}
    elif loading.is_users(env):
        found["--env"] = {"source": env, "sha256": env.rpartition("-")[2]}
    if levels:
        found["--levels"] = {
            "source": str(levels),
            "sha256": digest(files_under(levels)),
            "levels": level_digests(game),
        }
    if files := [*map(Path, game.FILES)] or (files_under(data) if data else ()):
        found["--data"] = {"source": str(data or files[0].parent), "sha256": digest(files)}
    for name in settings.tasks.named:
        if folder := opponents.saved_run(name):
            found[name] = of_model(str(folder), folder / "model")
    return found


def recorded(run: Path) -> Inputs:
    """Nothing, for a run of format 1 that has not been resumed since."""
    if not (file := run / "inputs.json").exists():
        return {}
    formats.check(saved := runs.read_json(file), file, inputs=dict)
    for each in saved["inputs"].values():
        formats.check(each, file, source=str, sha256=str)
    return saved["inputs"]


def record(run: Path, inputs: Inputs) -> None:
    runs.write_json(run / "inputs.json", {"nanomage": __version__, "inputs": inputs})


def changes(then: Inputs, now: Inputs) -> list[str]:
    """The inputs that are not what they were, by name."""
    differing = [name for name in now if name in then and now[name]["sha256"] != then[name]["sha256"]]
    return [f"{name} {now[name]['source']}" if name.startswith("--") else f"the opponent {name}" for name in differing]


def check_unchanged(run: Path | None, then: Inputs, now: Inputs) -> None:
    if run and (changed := changes(then, now)):
        revision = then.get("--model", {}).get("revision") if changed[-1].startswith("--model") else None
        remedy = f"give --model a folder with its revision {revision}" if revision else "put back what it had"
        raise UserError(
            f"{' and '.join(changed)} changed since {run} was trained: {remedy}, "
            f"or start a new run with --model {run / 'model'}"
        )


def shares_levels(run: Path, levels: Path, game: envs.Game) -> bool:
    """Whether another file holds any of the run's levels."""
    known = recorded(run).get("--levels", {})
    shared = set(known.get("levels", ())) & set(level_digests(game))
    return bool(shared) or digest(files_under(levels)) == known.get("sha256")


def level_digests(game: envs.Game) -> list[int]:
    return sorted(zlib.crc32(level.encode()) for level in game.LEVELS)


def may_have_moved(run: Path, name: str, old: Any, new: Any) -> bool:
    """Whether a setting differs only in where its files lie. If their digest is not known, the old must be gone."""
    if name in ("opponents", "join"):
        folders = [(opponents.saved_run(a), opponents.saved_run(b)) for a, b in zip(old, new, strict=False) if a != b]
        moved = [a and b and (f"run:{a}" in recorded(run) or not a.exists()) for a, b in folders]
        return len(old) == len(new) and all(moved)
    is_users = name == "env" and loading.same_game(old, new) and loading.held_out(old) == loading.held_out(new)
    if not (is_users or (name in ("levels", "data", "model") and Path(new).is_absolute())):
        return False
    return f"--{name}" in recorded(run) or (old is not None and Path(old).is_absolute() and not Path(old).exists())


def departures(run: Path, settings: Settings, game: envs.Game) -> list[str]:
    """How the run differs here from what was trained, without any flag having asked for it. Each is also noted."""
    (saved, unknown), now = runs.read_settings(run), of_game(settings, game)
    for name in ("levels", "data"):
        if getattr(settings.game, name) != saved[name]:
            now.pop(f"--{name}", None)
    found = [f"{name} has changed since training" for name in changes(recorded(run), now)]
    found += [f"this nanomage lacks the run's {runs.named(unknown)}"] if unknown else []
    for each in found:
        note(each)
    return found
