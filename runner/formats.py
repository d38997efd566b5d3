"""What the files of a run folder must hold, and bringing those of an earlier format up to date."""

from pathlib import Path
from typing import Any

from ..errors import UserError, require, shortened
from . import cli

FORMAT = 2
RETIRED = ("reflection_draws", "fade_steps", "form_kl", "form_explore")  # settings of format 1
Record = dict[str, Any]
Means = list[float | None]
SERIES = ("reward_by_episode", "pass_at", "success_by_episode", "lost_by_episode")  # in an evaluation, by episode


def from_format_1(config: Record) -> Record:
    """Its settings as they are now spelled."""
    config = dict(config)
    config |= {"quote": False, "unaided": 0.0} | ({} if config["form"] else {"label": " Lesson:"})
    config["thinking"] = config["style"] == "think"
    config["split_by_place"] = config["levels"] is not None
    if config["model"] == "tiny" and config["dtype"] == "auto":
        config["dtype"] = "fp32"
    if config["preset"] == "paper" and config["returns"] == "differential":
        config["returns"] = "paper"
    tries = config["eval_episodes"]
    if config["preset"] in ("grpo", "gigpo") and tries and config["group_size"] % tries == 0:
        config |= {"episodes": tries, "group_size": config["group_size"] // tries, "eval_episodes": 0}
    return config


def check(record: Any, file: Path, **hints: Any) -> None:
    """Require these keys, of these types."""
    require(isinstance(record, dict), f"{file} is damaged: {shortened(repr(record), 60)} should be an object")
    for key, hint in hints.items():
        try:
            cli.converted(record.get(key), hint)
        except TypeError as wanted:
            shown = shortened(repr(record.get(key)), 60)
            raise UserError(f"{file} is damaged: {key} must be {wanted}, and holds {shown}") from None


def check_evaluation(report: Any, file: Path) -> None:
    check(report, file, step=int, flags=str, unit=str, pass_at=Means, yardsticks=dict, by_opponent=dict)
    check(report, file, true_reflections=float | None)
    check(report["yardsticks"], file, **dict.fromkeys(report["yardsticks"], float))
    episodes = len(report["pass_at"])
    wholes = [report, *(report[key] for key in ("held_out", "blanked", "swapped") if key in report)]
    for whole in wholes:
        check(whole, file, by_opponent=dict)
        for part in (whole, *whole["by_opponent"].values()):
            for key in SERIES:
                check(part, file, **{key: Means, f"{key}_ci": list[tuple[float, float] | None]})
                whole_length = 0 < episodes == len(part[key]) == len(part[f"{key}_ci"])
                require(whole_length, f"{file} is damaged: {key} and pass_at must have a value for each episode")


def check_metrics(row: Any, file: Path, episodes: int) -> None:
    check(row, file, step=int, seconds=float, reward_by_episode=Means, reward_by_opponent=dict)
    require(
        len(row["reward_by_episode"]) == episodes, f"{file} does not fit config.json, which has {episodes} episodes"
    )
