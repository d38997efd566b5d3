"""Reading flags, and checking values from a file or from Python against their types, with one-line errors."""

import dataclasses
import io
import math
import os
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import docstring_parser
import tyro

from errors import UserError, require, shortened

Values = dict[str, Any]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def spelled(values: Values) -> str:
    """The flags that give these values."""
    words = []
    for name, value in values.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        else:
            words += [flag(name), *(value if isinstance(value, tuple) else [value])]
    return " ".join(shlex.quote(str(word)) for word in words)


def names(kind: type) -> Values:
    """The fields that have a flag, with their types."""
    hints = get_type_hints(kind, include_extras=True)
    return {name: hint for name, hint in hints.items() if get_origin(hint) is not Annotated}


@cache
def flags_of(kind: type, extra: tuple[tuple[str, str], ...] = ()) -> type:
    """A dataclass's fields as flags with no defaults, which presets and saved runs are left to fill."""
    helps = {each.arg_name: each.description for each in docstring_parser.parse_from_object(kind).params}
    helps |= dict(extra)
    fields: list[Any] = []
    for name, hint in (dict.fromkeys(dict(extra), bool) | names(kind)).items():
        whole = hint in (int, int | None)  # read as any number, so that 1e3 and 100.0 will do
        arg = tyro.conf.arg(help=helps[name], help_behavior_hint="", metavar="INT" if whole else None)
        fields.append((name, Annotated[(int | float if whole else hint) | None, arg], None))
    return dataclasses.make_dataclass(kind.__name__, fields, namespace={"__doc__": kind.__doc__})


def given(kind: type, argv: list[str] | None = None, extra: tuple[tuple[str, str], ...] = ()) -> Values:
    """The fields that the command line sets."""
    words = [word.rstrip("\r") for word in (sys.argv[1:] if argv is None else argv)]  # from a script saved on Windows
    with box_as_line():
        values: Any = vars(tyro.cli(flags_of(kind, extra), args=words, config=(tyro.conf.DisallowNone,)))
    switches = {name: bool(values.pop(name)) for name, _ in extra}
    return typed(kind, {name: x for name, x in values.items() if x is not None}, "the command line") | switches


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
    wanted = f"{'above' if above else 'at least'} {low}" + (f" and at most {high:,}" if high < math.inf else "")
    for name in names.split():
        value = getattr(values, name)
        for x in value if isinstance(value, tuple) else [] if value is None else [value]:
            fits = (low < x if above else low <= x) and x <= high and x < math.inf
            require(fits, f"{flag(name)} must be {wanted}, not {x}")


def converted(value: Any, hint: Any) -> Any:
    """A value as the type that is hinted, or a TypeError that says what it should be."""
    value = value.tolist() if hasattr(value, "tolist") else value  # numpy's numbers and arrays
    origin, parts = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):  # a type or None
        return None if value is None else converted(value, parts[0])
    if origin is Literal:
        if value not in parts:
            raise TypeError(f"one of {', '.join(parts)}")
        return value
    if origin in (tuple, list):
        any_length = origin is list or parts[-1] is ...
        if not isinstance(value, list | tuple) or not (any_length or len(value) == len(parts)):
            raise TypeError("a list" if any_length else f"a list of {len(parts)}")
        return origin(converted(x, parts[0]) for x in value)
    if hint in (Path, str) and isinstance(value, str | os.PathLike):
        return Path(os.path.expanduser(value)) if hint is Path else os.fspath(value)
    if hint in (int, float) and type(value) in (int, float) and (hint is float or value % 1 == 0):
        return hint(value)
    if type(value) is not hint:
        raise TypeError(f"of type {hint.__name__}")
    return value


def typed(kind: type, values: Values, source: object) -> Values:
    """Values as the fields of `kind` hold them. Each must be a field, and fit it."""
    hints, result = get_type_hints(kind), {}
    for name, value in values.items():
        require(name in hints, f"{source} has the unknown setting {name}")
        try:
            result[name] = converted(value, hints[name])
        except TypeError as wanted:
            shown = shortened(repr(value), 60)
            raise UserError(f"in {source}, {name} ({flag(name)}) must be {wanted}, not {shown}") from None
    return result
