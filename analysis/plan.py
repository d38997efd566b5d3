"""What a sweep is to run: experiments, their variants, and a run folder for each seed. See docs/sweeps.md."""

import os
import re
import shlex
import tomllib
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from .. import config
from ..config import INCIDENTAL, Settings
from ..errors import UserError, require
from ..runner import cli, commands, inputs, loading, opponents, runs
from ..runner.arguments import EvalFlags
from ..runner.flags import MOST_SEEDS, for_new_run


@dataclass(frozen=True)
class Experiment:
    """One table of a plan."""

    variants: dict = field(default_factory=dict)  # name: train.py's flags. The others are compared with the first
    flags: str = ""  # for all of them
    eval: str = ""  # eval.py's
    measures: tuple[str, ...] = ()  # the columns, if not the usual ones
    seeds: int = 3


class Run(NamedTuple):
    folder: Path
    settings: Settings
    test: dict[str, Any]  # what it is measured on


def read(file: Path) -> dict[str, Experiment]:
    """Keys above the first table hold for every table."""
    try:
        content = tomllib.loads("\n".join(file.read_text("utf-8-sig").splitlines()))
    except ValueError as error:
        raise UserError(f"{file} is not TOML in UTF-8: {error}") from error
    tables = {name: x for name, x in content.items() if isinstance(x, dict) and name != "variants"}
    shared = {name: x for name, x in content.items() if name not in tables}
    experiments = {}
    for name, table in (tables or {file.stem: {}}).items():
        own = Experiment(**cli.typed(Experiment, shared | table, f"[{name}] in {file}"))
        experiments[name] = experiment = replace(own, flags=f"{shared.get('flags', '')} {table.get('flags', '')}")
        strings = all(isinstance(x, str) for x in (*experiment.variants.values(), *experiment.measures))
        require(experiment.variants and strings, f'[{name}] in {file} needs variants, such as variants.a = "--lr 1e-3"')
    return experiments


def varying(flag: str, values: tuple[str, ...]) -> dict[str, Experiment]:
    """The plan of `--vary FLAG VALUE ...`."""
    option, name = cli.flag(flag), flag.replace("-", "_")
    require(name in cli.names(Settings), f"--vary {flag}: train.py has no {option}")
    switches = {"on": option, "off": cli.flag(f"no_{name}")} if cli.hints(Settings)[name] is bool else {}
    return {flag: Experiment({x: switches.get(x, f"{option} {x}") for x in values})}


def lay_out(experiments: dict[str, Experiment], out: Path) -> dict[str, dict[str, list[Run]]]:
    """Each variant's runs, all checked before any begins. Variants with the same settings share theirs."""
    folders: dict[Hashable, Path] = {}
    tables: dict[str, dict[str, list[Run]]] = {name: {} for name in experiments}
    for name, experiment in experiments.items():
        require(0 < experiment.seeds <= MOST_SEEDS, f"{name}: seeds must be from 1 to {MOST_SEEDS:,}")
        for variant, flags in experiment.variants.items():
            with cli.at(f"in the train.py flags of {name}, {variant}"):
                given = cli.given(Settings, shlex.split(f"{experiment.flags} {flags}"))
                require(
                    not given.keys() & {"seed", "out", "resume"}, "the sweep sets --seed, --out and --resume itself"
                )
                settings = for_new_run(given).settings
                test = test_of(experiment, settings)
            tables[name][variant] = own = []
            has_seed = settings.run.steps or config.from_scratch(settings.run.model)
            for seed in range(experiment.seeds if has_seed else 1):
                seeded, folder = settings.but(seed=seed), out / slug(name) / slug(variant) / f"seed-{seed}"
                require(
                    folder not in folders.values(), f"{name}: {variant} and another variant both name {folder.parent}"
                )
                own.append(Run(folders.setdefault(in_effect(seeded), folder), seeded, test))
                check_same(own[-1])
    return tables


def in_effect(settings: Settings) -> tuple[Settings, tuple[str, ...]]:
    """Settings without the name of the preset that they came from."""
    return config.as_played(settings).but(preset=None), settings.variants


@cache
def eval_flags(flags: str) -> dict[str, Any]:
    return cli.given(EvalFlags, shlex.split(flags))


def point_to_shared(tables: dict[str, dict[str, list[Run]]], out: Path) -> None:
    """Leave a list where a variant's runs are another's, for report.py to follow."""
    for name, variants in tables.items():
        for variant, own in variants.items():
            home = out / slug(name) / slug(variant)
            if elsewhere := [os.path.relpath(run.folder, home) for run in own if run.folder.parent != home]:
                home.mkdir(parents=True, exist_ok=True)
                runs.write_json(home / "shared.json", elsewhere)


def test_of(experiment: Experiment, settings: Settings) -> dict[str, Any]:
    """Check the flags for eval.py. Returns what a run with these settings will be measured on."""
    given = eval_flags(experiment.eval)
    owned = given.keys() & {"run", "model", "preset", "transcripts", "json"}
    require(not owned, f"a sweep cannot pass {' or '.join(map(cli.flag, sorted(owned)))} to eval.py")
    _, played, seen, _ = commands.for_measuring(
        given | {"run": Path(os.devnull)}, settings.flat()
    )  # it has no folder yet
    game = loading.load(played)
    pool, split = opponents.tested(game, played)
    unseen = [] if seen is None else opponents.unseen(game, game.HELD_OUT, seen)
    return {
        "game": (played.game.env, played.game.levels, played.game.data, played.variants, split),
        "pool": [(member.name, round(member.weight, 9), member.deals) for member in pool],
        "held-out pool": [member.name for member in unseen],
        "number of episodes": played.test.eval_episodes or played.play.episodes,
    } | {cli.flag(name): played.flat()[name] for name in ("seat", "deal", "switch_at", "stop_at_success")}


def slug(name: str) -> str:
    return re.sub(r"[^\w.+-]+", "-", name.lower()).strip("-.") or "variant"


def check_same(run: Run) -> None:
    """A folder from an earlier sweep counts only if it was trained as this one asks."""
    if (run.folder / "config.json").exists():
        saved, unknown = runs.read_settings(run.folder)
        saved, asked = (in_effect(settings)[0].flat() for settings in (Settings.of(saved), run.settings))
        changed = [
            cli.flag(name)
            for name in sorted(asked.keys() - INCIDENTAL - {"out", "resume"})
            if saved[name] != asked[name]
        ] + [cli.flag(name) for name in unknown]
        require(not changed, f"{run.folder} was run with another {', '.join(changed)}: move it, or give another --out")
        now = inputs.of_game(run.settings, loading.load(run.settings))
        inputs.check_unchanged(run.folder, inputs.recorded(run.folder), now)
