"""Training in a notebook, under a curve that grows as it goes."""

import io
import threading
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

from .. import config, train
from ..analysis import page, records
from ..runner import commands, runs

SECONDS = 3  # between drawings


def train_live(out: str | Path, **flags: Any) -> Path:
    """`train` for a new run, with its reward by episode in place of what it would print."""
    from IPython.display import HTML, display

    from ..analysis import charts

    resolved = commands.for_training(commands.from_python(config.Settings, flags | {"out": out}))
    folder, done = Path(out).expanduser(), threading.Event()
    shown = display(HTML("Starting..."), display_id=True)

    def draw() -> None:
        if runs.whole_lines(folder / runs.LOGS[0]):
            with charts.styled():
                shown.update(HTML(page.drawn(charts.rewards(records.read([folder])), folder.name)))

    def keep_drawing() -> None:
        while not done.wait(SECONDS):
            draw()

    (painter := threading.Thread(target=keep_drawing)).start()
    try:  # in this thread, where the notebook's stop button reaches it
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            return train.run(resolved)
    finally:
        done.set()
        painter.join()
        draw()
