"""Play against a trained agent, or watch it: `python play.py --run RUN [--opponent NAME]`."""

from __future__ import annotations

import random
import re
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import cli
import eval as evaluation
import population
import runs
import summary
from envs import BLANK, Ask, End, Luck, advance
from errors import UserError, one_line, printable
from prompts import read_action, result
from runner import loading

if TYPE_CHECKING:
    from eval import Trial
    from prompts import Prompter
    from rivals import Steps
    from rollout import MetaEpisode


@dataclass(frozen=True)
class PlayArgs:
    """Play a meta-episode against a trained agent. With --opponent, or in a one-player game, watch it play."""

    run: Path | None = None
    """A run folder."""
    opponent: str | None = None
    """Watch the agent against this opponent, or on this class of tasks."""
    seat: Literal["first", "second"] | None = None
    """Where you sit, or the agent when you watch. By default, the agent gets one that it trained in."""
    episodes: int | None = None
    """By default, as it was trained."""
    deal: Literal["replay", "fresh"] | None = None
    """Whether each episode replays the same deal. By default, as it was trained."""
    temperature: float | None = None
    """0 is greedy. By default, as it is evaluated."""
    seed: int | None = None
    """Fixes the seat, the deal and all luck. By default, they are new each time."""
    env: str | None = None
    """The game's file, if it has moved."""
    levels: Path | None = None
    """A file of Sokoban levels."""
    data: Path | None = None
    """The folder of WebShop's or ALFWorld's files."""
    device: Literal["auto", "cuda", "mps", "cpu"] = "auto"
    """The first of these that there is."""


def say(text: str) -> None:
    print(printable(text, keep="\n"), flush=True)


def under(board: str, text: str) -> str:
    board = board.strip("\n")
    return f"\n{board}\n" * bool(board) + text


def situation(ask: Ask) -> str:
    return under(ask.picture or ask.view, ask.text.strip(", "))


def ending(end: End) -> str:
    return under(end.picture, result(end).strip(",. ") + ".")


def begins(typed: str, action: str) -> bool:
    """Whether it is the start of an action. Part of a number is another number, and a blank must be filled."""
    cuts_a_number = re.search(r"\d$", typed) and re.match(r"\.?\d", action[len(typed) :])
    return bool(typed) and action.lower().startswith(typed.lower()) and not cuts_a_number and BLANK not in action


def ask_person(ask: Ask) -> str:
    """Until they type a legal action, or the start of just one."""
    while True:
        typed = input(printable(f"{situation(ask)} [{' / '.join(ask.actions)}] ", keep="\n")).strip()
        begun = [action for action in ask.actions if begins(typed, action)]
        if action := read_action(typed, ask) or (begun[0] if len(begun) == 1 else None):
            return action
        if typed.casefold() in ("q", "quit", "exit"):
            raise EOFError
        problem = f"could be {' or '.join(begun)}" if begun else "is not a move here"
        say(f"{typed!r} {problem}. Type one of those in brackets, or quit.")


def begin(n: int, meta: MetaEpisode, prompter: Prompter) -> None:
    if 0 < n <= len(meta.lessons):
        say(f"The agent reflects: {prompter.chat.decode(meta.lessons[n - 1]).strip()}")
    say(f"\nEpisode {n + 1}")


def against_person(trial: Trial, task: population.Task, rng: random.Random) -> list[float]:
    """The person plays the game as an agent would, with the agent as its rival."""
    from rivals import Match

    match, deal, rewards = Match(trial.game, "", trial.prompter, rng.getrandbits(62)), task.deal, []
    say(f"You move {('second', 'first')[task.seat]}, and the agent is 'he'. In its reflections, 'he' is you.")
    say("Type a move, or quit to leave.")
    if trial.args.deal == "replay" and len(task.member.deals) > 1:
        say("Each episode replays the same deal. For new cards each time, add --deal fresh.")
    if not trial.prompter.reflects:
        say(f"This agent writes no reflections: it was trained with --memory {trial.args.memory}.")
    for n in range(trial.args.episodes):
        begin(n, match.meta, trial.prompter)
        deal = rng.choice(task.member.deals) if trial.args.deal == "fresh" else deal
        seen = advance(episode := match.episode(1 - task.seat, deal, rng.getrandbits(62)), None)
        while not isinstance(seen, End):
            seen = advance(episode, ask_person(seen) if isinstance(seen, Ask) else trial.policy([seen])[0])
        say(ending(seen))
        rewards.append(seen.reward)
    return rewards


def watch(trial: Trial, task: population.Task, rng: random.Random) -> list[float]:
    from rollout import MetaEpisode, drive, meta_episode

    meta, prompter, game = MetaEpisode(task), trial.prompter, copy(trial.game)

    def narrated(*setup: Any) -> Steps:
        begin(len(meta.rewards), meta, prompter)
        seen = advance(episode := trial.game.play(*setup), None)
        while not isinstance(seen, End):
            answer = yield seen
            if isinstance(seen, Ask):
                thought = f"\nThe agent thinks: {prompter.chat.decode(meta.turns[-1].reply.ids)}" * prompter.think
                say(f"{situation(seen)} {answer or 'make no valid move'}{thought}")
            seen = advance(episode, answer)
        say(ending(seen))
        return seen

    game.play = narrated
    say(f"The agent, which is 'you' below, meets {task.member.name}.")
    luck, seed, reflection_seed = Luck(rng.getrandbits(62)), rng.getrandbits(62), rng.getrandbits(62)
    return drive([meta_episode(game, meta, prompter, luck, seed, reflection_seed)], trial.policy)[0].rewards


def main() -> None:
    with one_line(), suppress(EOFError):
        given = cli.given(PlayArgs)
        own = PlayArgs(**given)
        if own.run is None:
            raise UserError("give the agent's folder: --run RUN")
        given = {name: x for name, x in given.items() if name not in ("opponent", "seed")} | {"switch_at": 0}
        saved = runs.read_settings(own.run)[0]
        if own.opponent:
            given["opponents"] = (own.opponent,)
        elif any(name.startswith("run:") for name in (*saved["opponents"], *saved["join"])):
            saved |= {"pop_size": 1, "opponents": (), "join": (), "weights": ()}  # the person takes their place
        args, _ = evaluation.prepare(given, saved)
        runs.check_has_model(own.run)

        import checkpoint

        game, rng = loading.load(args.env, args.levels, args.data, args.variants), random.Random(own.seed)
        evaluation.departures(own.run, args, game)
        agent = checkpoint.load_agent(own.run, game, args)
        say(
            summary.which_step(
                {"step": agent.model.step, "logged_steps": len(runs.whole_lines(own.run / runs.LOGS[0]))}
            )
        )
        trial = evaluation.set_up(agent, game, evaluation.pool_of(game, args)[0], args)
        [task] = population.draw_tasks(game, trial.pool, args.seat, 1, rng)
        person = game.other_side and not own.opponent
        task = task._replace(seat=1 - task.seat) if person and own.seat else task
        say(game.RULES)
        if trial.prompter.reflects and args.style == "choose" and not args.form:
            say("Its reflections are free text, which in a small model is mostly noise.")
        try:
            rewards = (against_person if person else watch)(trial, task, rng)
        finally:
            print()
        say(f"{'Your' if person else 'Its'} {game.UNIT} by episode: {', '.join(f'{round(x, 2):+g}' for x in rewards)}")


if __name__ == "__main__":
    main()
