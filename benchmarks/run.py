"""Time nanomage beside its peers: `python benchmarks/run.py [--json]`. docs/speed.md has the results.

Each side runs in a process of its own, one after another, so that peak memory is its own. Ours goes
first and records what it did. A peer is then given those same prompts and reply lengths.
"""

import json
import os
import runpy
import subprocess
import sys
import tempfile
from ctypes.util import find_library
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any, Literal

HERE = Path(__file__).resolve().parent
runpy.run_path(str(HERE.parent / "__main__.py"))  # which makes this checkout the package

from nanomage.config import Run, from_scratch
from nanomage.errors import one_line, require
from nanomage.runner import cli

Row = Literal["step-short", "step-long", "generate", "generate-unshared", "scaling", "games"]


@dataclass(frozen=True)
class Options:
    """Time nanomage beside TRL, transformers and vLLM. All four default rows take about an hour on two cores."""

    rows: tuple[Row, ...] = ("step-short", "step-long", "generate", "generate-unshared")
    """What to time."""
    model: str = Run.model
    """A Hugging Face id or folder."""
    random_weights: bool = False
    """Read only the model's config and tokenizer, and time random weights of its size."""
    toy: bool = False
    """Shrink every workload, to see that the scripts run."""
    repeats: int = 3
    """Timed runs of each side, after a warm-up. The median is reported."""
    seconds_each: float = 150
    """A peer that has been timed for this long starts no further run."""
    patience: float | None = None
    """Stop generate_batch after this long, and report that as a lower bound. By default, once generate has won."""
    peers: bool = True
    """Time the peers too."""
    vllm_python: Path | None = None
    """The Python of an environment that has vLLM, to add it to the generation rows."""
    webshop: Path | None = None
    """WebShop's folder, to add it to the games row."""
    alfworld: Path | None = None
    """ALFWorld's folder, likewise."""
    json: bool = False
    """Print a list of rows in place of the table."""


def side(script: str, job: dict[str, Any], python: str | Path = sys.executable) -> dict[str, Any]:
    print(f"{job['row']}: {script} {job.get('method', '')}", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "job.json"
        file.write_text(json.dumps(job))
        env = os.environ | {"TRL_EXPERIMENTAL_SILENCE": "1"}
        if script == "peer_vllm":  # its CPU guide asks for these two libraries
            found = [find_library("tcmalloc_minimal"), *Path(python).parent.parent.glob("lib/libiomp5.so")]
            env["LD_PRELOAD"] = ":".join(str(library) for library in found if library)
            env["OMP_NUM_THREADS"] = str(job["threads"])
        done = subprocess.run([python, HERE / f"{script}.py", file], stdout=sys.stderr, env=env)
        require(done.returncode == 0, f"{script} failed on {job['row']}: see above")
        result = json.loads(file.read_text())
    print(f"{job['row']}: {script} took {result.get('seconds')} s", file=sys.stderr, flush=True)
    return result


def with_random_weights(source: str, folder: str) -> str:
    from shapes import save_random
    from transformers import AutoConfig, AutoTokenizer

    save_random(AutoConfig.from_pretrained(source), AutoTokenizer.from_pretrained(source), Path(folder))
    return folder


def compare(row: str, options: Options) -> list[dict[str, Any]]:
    job = {"row": row, "model": options.model, "repeats": options.repeats, "seconds_each": options.seconds_each}
    job |= {"toy": options.toy}
    if row == "games":
        folders = {name: str(path.resolve()) for name in ("webshop", "alfworld") if (path := getattr(options, name))}
        return side("game_costs", job | {"folders": folders})["rows"]
    ours = side("ours", job)
    if row == "scaling":
        return ours["rows"]
    job |= ours.pop("work")
    peers = {}
    if options.peers and row.startswith("step"):
        peers["TRL GRPOTrainer"] = side("peer_trl", job)
    elif options.peers and row.startswith("generate"):
        plain = side("peer_transformers", job | {"method": "generate"})
        # Only the faster of the two counts, so this one is stopped once it has lost.
        patience = options.patience or 1.05 * median(plain["seconds"])
        batched = side("peer_transformers", job | {"method": "generate_batch", "patience": patience})
        faster, slower = sorted([plain, batched], key=lambda result: median(result["seconds"]))
        peers[f"transformers {faster['method']}"] = faster | {"other_method_at_least_seconds": slower["seconds"]}
    if options.vllm_python and row.startswith("generate"):
        peers["vLLM"] = side("peer_vllm", job, options.vllm_python)

    def columns(prefix: str, result: dict[str, Any], runs: int) -> dict[str, Any]:
        """Steps differ in their work, so both sides' medians are of those that the peer took."""
        first = slice(runs if row.startswith("step") else None)
        medians = {name: median(x[first]) if isinstance(x, list) else x for name, x in result.items()}
        return {f"{prefix}_{name}": x for name, x in (medians | {"all_seconds": result["seconds"]}).items()}

    rows: list[dict[str, Any]] = [
        {"name": row + "-vllm" * (name == "vLLM"), "peer": name}
        | columns("ours", ours, len(result["seconds"]))
        | columns("peer", result, len(result["seconds"]))
        for name, result in peers.items()
    ]
    return [row | {"speedup": row["peer_seconds"] / row["ours_seconds"]} for row in rows] or [
        {"name": row, "peer": None, "peer_seconds": None} | columns("ours", ours, options.repeats)
    ]


def main() -> None:
    with one_line(), tempfile.TemporaryDirectory() as folder:
        options = Options(**cli.given(Options, sys.argv[1:]))
        cli.check_range(vars(options), "repeats seconds_each patience", 1)
        installed = find_spec("trl") and find_spec("psutil")
        require(installed or not options.peers, "the peers are not installed: pip install '.[bench]'")
        require(
            not (options.peers and from_scratch(options.model)),
            "the peers need a saved model: give a run's model folder",
        )
        if options.random_weights:
            options = replace(options, model=with_random_weights(options.model, folder))
        rows = [result for row in options.rows for result in compare(row, options)]
    if options.json:
        print(json.dumps(rows, indent=1))
        return
    for row in rows:
        print(row.pop("name"))
        for name, value in row.items():
            if value is not None:
                print(f"  {name:35}{json.loads(json.dumps(value), parse_float=lambda x: round(float(x), 2))}")


if __name__ == "__main__":
    main()
