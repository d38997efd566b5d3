"""Reading flags, and checking values from a file or from Python against their types, with one-line errors."""

import dataclasses
import io
import math
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import docstring_parser
import tyro

from .. import config
from ..errors import UserError, require, shortened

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


def sections(kind: type) -> list[type]:
    return config.SECTIONS if kind is config.Settings else [kind]


@cache
def hints(kind: type) -> Values:
    """Each field's type."""
    own = {name: hint for section in sections(kind) for name, hint in get_type_hints(section).items()}
    return own | {name: hints(config.Settings)[name] for name in getattr(kind, "SETTINGS", "").split()}


def names(kind: type) -> list[str]:
    """The fields that have a flag."""
    return [name for name in hints(kind) if name not in config.NO_FLAG]


@cache
def flags_of(kind: type, switches: tuple[tuple[str, str], ...]) -> type:
    """A dataclass's fields as flags with no defaults, which presets and saved runs are left to fill.

    Those of the settings come under headings, after the common ones.
    """
    docs = [
        docstring_parser.parse_from_object(section) for section in dict.fromkeys([*config.SECTIONS, *sections(kind)])
    ]
    helps = {each.arg_name: each.description for doc in docs for each in doc.params} | dict(switches)

    def as_flag(name: str) -> tuple[str, Any, None]:
        hint = hints(kind).get(name, bool)
        whole = hint in (int, int | None)  # read as any number, so that 1e3 and 100.0 will do
        arg = tyro.conf.arg(help=helps[name], help_behavior_hint="", metavar="INT" if whole else None)
        return name, Annotated[(int | float if whole else hint) | None, arg], None

    def made(like: type, fields: list[Any]) -> type:
        return dataclasses.make_dataclass(like.__name__, fields, namespace={"__doc__": like.__doc__})

    common = config.COMMON.split() if kind is config.Settings else names(kind)
    fields: list[Any] = [as_flag(name) for name in (*common, *dict(switches))]
    for heading, section in get_type_hints(kind).items() if kind is config.Settings else ():
        group = made(section, [as_flag(name) for name in names(section) if name not in common])
        fields.append((heading, group, dataclasses.field(default_factory=group)))
    return made(kind, fields)


def given(kind: type, words: list[str], switches: dict[str, str] | None = None) -> Values:
    """The fields that the command line sets, and whether each of the `switches`, which are no fields, is on."""
    words, switches = [word.rstrip("\r") for word in words], switches or {}  # from a script saved on Windows
    with box_as_line():
        markers = tyro.conf.DisallowNone, tyro.conf.OmitArgPrefixes
        parsed: Any = tyro.cli(flags_of(kind, tuple(switches.items())), args=words, config=markers)
    values: Values = {}
    for name, value in vars(parsed).items():
        values |= vars(value) if dataclasses.is_dataclass(value) else {name: value}
    on = {name: bool(values.pop(name)) for name in switches}
    return typed(kind, {name: x for name, x in values.items() if x is not None}, "the command line") | on


def own(kind: type, values: Values) -> Any:
    """A command's dataclass, from those of the values that are its fields."""
    return kind(**{name: values[name] for name in get_type_hints(kind) if name in values})


@contextmanager
def at(place: str) -> Iterator[None]:
    """Say where a bad flag is."""
    try:
        yield
    except (UserError, ValueError) as error:  # shlex raises the latter
        raise UserError(f"{place}: {error}") from error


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


def check_range(values: Values, names: str, low: float, high: float = math.inf, above: bool = False) -> None:
    """Require each named field, unless it is absent, to be finite and from `low` (or `above` it) to `high`."""
    wanted = f"{'above' if above else 'at least'} {low}" + (f" and at most {high:,}" if high < math.inf else "")
    for name in names.split():
        value = values.get(name)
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
    result = {}
    for name, value in values.items():
        require(name in hints(kind), f"{source} has the unknown setting {name}")
        try:
            result[name] = converted(value, hints(kind)[name])
        except TypeError as wanted:
            shown = shortened(repr(value), 60)
            raise UserError(f"in {source}, {name} ({flag(name)}) must be {wanted}, not {shown}") from None
    return result
