"""Failures that the user can fix, and how a script reports them: one line, no traceback."""

import io
import sys
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any


class UserError(Exception):
    """Bad input. The message names the cause and the fix."""


class GameError(UserError):
    """A game failed in play. No weight had moved, so the run's last whole step can be saved."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def function_for(names: dict[str, Any], name: str) -> Any:
    """A choice such as `--returns final` is the function `final_return`, among a module's `names`."""
    require(name in names, f"{Path(names['__file__']).name} has no function {name}: write it")
    return names[name]


def printable(text: str, keep: str = "") -> str:
    """Spell out control characters, so that a terminal shows them and does not obey them."""
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) == "Cc" and c not in keep else c for c in text)


def note(message: str) -> None:
    """Tell the user something beside the output proper."""
    print(printable(f"note: {message}"), file=sys.stderr, flush=True)


def shortened(text: str, most: int) -> str:
    """On one line, without its middle if it is long: an error may quote a whole file."""
    text = " ".join(text.split())
    return text if len(text) <= most else f"{text[: most // 2]} ... {text[-most // 2 :]}"


@contextmanager
def one_line() -> Iterator[None]:
    """Run a script's body. A bug still gets its traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what the terminal's encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with if_out_of_memory("pick a smaller --model, or train with --lora 16"):
            yield
    except (UserError, OSError) as error:
        sys.exit("error: " + printable(shortened("; ".join([str(error), *getattr(error, "__notes__", ())]), 800)))
    except KeyboardInterrupt as stop:
        with suppress(OSError):  # the terminal may be gone
            for advice in getattr(stop, "__notes__", ()):
                print(printable(f"Stopped; {advice}"), flush=True)
        sys.exit(130)


@contextmanager
def if_out_of_memory(advice: str) -> Iterator[None]:
    """Name the flag to lower. Only CUDA has an exception type for this, hence the words."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        words = ("out of memory", "allocate memory", "not enough memory")
        if isinstance(error, MemoryError) or any(word in str(error) for word in words):
            raise UserError(f"out of memory: {advice}") from error
        raise
