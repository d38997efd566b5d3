"""Try everything on a GPU, offline and with random weights: `python benchmarks/gpu.py`.

Each part has a process and a time limit of its own, and its result is written as soon as it is known.
"""

import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

HERE = Path(__file__).resolve().parent
runpy.run_path(str(HERE.parent / "__main__.py"))  # which makes this checkout the package

from nanomage.errors import one_line
from nanomage.runner import cli

Part = Literal["tiny", "default", "lora", "learners", "rehearse", "decode", "paper", "generate", "generate-unshared"]
# Whole runs show that the parts work together. They are not timed, so they share the card.
RUNS = {"tiny": "toy", "default": "SmolLM2-135M", "lora": "Qwen3-0.6B", "learners": "SmolLM2-135M"}
RUNS |= {"rehearse": "SmolLM2-135M"}
TIMED = {"decode": "Qwen3-4B", "paper": "Qwen3-4B", "generate": "Qwen3-0.6B", "generate-unshared": "Qwen3-0.6B"}


@dataclass(frozen=True)
class Options:
    """Whole runs, a step of the paper's size, decoding, and transformers beside us."""

    parts: tuple[Part, ...] = get_args(Part)
    """What to try."""
    toy: bool = False
    """Make every model and workload small enough for a CPU."""
    seconds_each: float = 180
    """A part is stopped after this long."""
    out: Path = Path("gpu.jsonl")
    """Each part adds a line to this file."""


def attempt(job: dict[str, Any], folder: Path, limit: float) -> dict[str, Any]:
    """A part's figures, or why there are none."""
    file, start = folder / f"{job['row']}.json", time.perf_counter()
    file.write_text(json.dumps(job | {"folder": str(folder / job["row"])}))
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    command = [sys.executable, str(HERE / "gpu_parts.py"), str(file)]
    with subprocess.Popen(command, stdout=sys.stderr, env=env, process_group=0) as process:
        try:
            failure = f"exit status {process.returncode}: see above" if process.wait(limit) else None
        except subprocess.TimeoutExpired:
            failure = f"stopped after {limit:g} s: raise --seconds-each"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # with any peer that it started
    figures = {"failed": failure} if failure else json.loads(file.read_text())
    return {"part": job["row"], "wall_seconds": time.perf_counter() - start} | figures


def main() -> None:
    with one_line(), tempfile.TemporaryDirectory() as temporary:
        options, folder = Options(**cli.given(Options, sys.argv[1:])), Path(temporary)
        cli.check_range(vars(options), "seconds_each", 1)
        from shapes import save_shape

        shapes = {part: "toy" if options.toy else (RUNS | TIMED)[part] for part in options.parts}
        for shape in set(shapes.values()):
            save_shape(shape, folder / shape)

        jobs = [{"row": part, "model": str(folder / shape), "toy": options.toy} for part, shape in shapes.items()]
        failed = False
        for kind, at_once in [(RUNS, os.cpu_count()), (TIMED, 1)]:
            with ThreadPoolExecutor(at_once) as pool:
                started = [
                    pool.submit(attempt, job, folder, options.seconds_each) for job in jobs if job["row"] in kind
                ]
                for done in as_completed(started):
                    failed |= "failed" in done.result()
                    print(json.dumps(done.result()), flush=True)
                    with options.out.open("a") as out:
                        print(json.dumps(done.result()), file=out)
    sys.exit(failed)


if __name__ == "__main__":
    main()
