"""Being told to stop: by Ctrl-C, a closed terminal or a scheduler."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")


@contextmanager
def held_back(message: str, impatient: bool = True) -> Iterator[threading.Event]:
    """Turn those signals into an event, so that the work can be saved. If `impatient`, a second Ctrl-C gets through."""
    stop, presses = threading.Event(), 0

    def handle(number: int, _frame: object) -> None:
        nonlocal presses
        presses += number == signal.SIGINT
        if presses > 1 and impatient:
            raise KeyboardInterrupt
        if message and not stop.is_set():
            with suppress(OSError):  # the terminal may be gone
                os.write(2, f"\n{message}\n".encode())
        stop.set()

    with handled_by(handle):
        yield stop


def as_ctrl_c() -> AbstractContextManager[None]:
    return handled_by(signal.default_int_handler)


@contextmanager
def handled_by(handler: Callable[[int, Any], object]) -> Iterator[None]:
    numbers = [getattr(signal, name) for name in NAMES if hasattr(signal, name)]
    wanted = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]  # as under nohup
    in_main = threading.current_thread() is threading.main_thread()  # no other may handle signals
    before = {number: signal.signal(number, handler) for number in wanted if in_main}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)
