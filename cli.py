"""Reading flags into a dataclass, with one-line errors."""

import dataclasses
import io
import math
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import tyro

from errors import UserError, require


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def spelled(values: dict[str, Any]) -> str:
    """The flags that give these values."""

    def words(name: str, value: Any) -> list[Any]:
        if isinstance(value, bool):
            return [flag(name if value else f"no_{name}")]
        return [flag(name), *(value if isinstance(value, tuple) else [value])]

    return " ".join(str(word) for name, value in values.items() for word in words(name, value))


def given(kind: type, argv: list[str] | None = None) -> dict[str, Any]:
    """The fields that the command line sets. The rest are left out, for presets and saved runs to fill."""
    argv = sys.argv[1:] if argv is None else argv
    with box_as_line():
        values = dataclasses.asdict(tyro.cli(kind, args=argv))
    words = {word.partition("=")[0].replace("_", "-") for word in argv}
    return {name: x for name, x in values.items() if x is not None and {flag(name), flag(f"no_{name}")} & words}


@contextmanager
def box_as_line() -> Iterator[None]:
    """tyro draws its errors in a box, whose first paragraph names the cause."""
    with redirect_stderr(io.StringIO()) as box:
        try:
            yield
        except SystemExit as stop:
            if not stop.code:
                raise
            lines = [line.strip("│| ") for line in re.sub(r"\x1b\[[0-9;]*m", "", box.getvalue()).strip().splitlines()]
            cause = next(part for part in re.split(r"[─-]{3,}", " ".join(lines[1:])) if part.strip())
            raise UserError(f"{cause.strip(' .')}; see --help") from None


def check_range(values: object, names: str, low: float, high: float = math.inf, above: bool = False) -> None:
    """Require each named field, unless it is None, to be finite and from `low` (or `above` it) to `high`."""
    wanted = f"{'above' if above else 'at least'} {low:g}" + (f" and at most {high:g}" if high < math.inf else "")
    for name in names.split():
        value = getattr(values, name)
        for x in value if isinstance(value, tuple) else [] if value is None else [value]:
            fits = (low < x if above else low <= x) and x <= high and x < math.inf
            require(fits, f"{flag(name)} must be {wanted}, not {x}")


def typed(kind: type, values: dict[str, Any], source: object) -> dict[str, Any]:
    """Values from a file, with lists as tuples. Each must be a field of `kind`, and fit it."""
    values = {name: tuple(x) if isinstance(x, list) else x for name, x in values.items()}
    hints, defaults = get_type_hints(kind), dataclasses.asdict(kind())

    def fits(value: Any, default: Any, hint: Any) -> bool:
        if get_origin(hint) is Literal:
            return value in get_args(hint)
        return isinstance(
            value, {float: (int, float), type(None): (str, Path, type(None))}.get(type(default), type(default))
        )

    wrong = [
        f"{name} ({x!r})" for name, x in values.items() if name not in hints or not fits(x, defaults[name], hints[name])
    ]
    require(not wrong, f"{source} has unknown or mistyped settings: {', '.join(wrong)}")
    return values
