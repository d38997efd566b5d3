"""Play against a trained agent, or watch it: `python play.py --run RUN [--opponent NAME]`."""

import random
import re
import runpy
import sys
from contextlib import suppress
from copy import copy
from functools import cache
from pathlib import Path
from typing import Any

if __name__ == "__main__":  # go on as part of the package, where the imports below work
    runpy.run_path(str(Path(__file__).resolve().with_name("__main__.py")), {"SCRIPT": sys.argv[0]}, "__main__")

from . import eval as evaluation
from . import population
from .analysis import summary
from .analysis.trial import Trial
from .engine.batching import drive
from .envs import BLANK, Ask, End, advance
from .errors import printable
from .options.rivals import Match, Steps
from .prompts import Prompter, read_action, result
from .rollout import MetaEpisode, Seeds, meta_episode
from .runner import commands, opponents, runs
from .runner.arguments import PlayFlags


def say(text: str) -> None:
    print(printable(text, keep="\n"), flush=True)


def under(board: str, text: str) -> str:
    board = board.strip("\n")
    return f"\n{board}\n{text}" if board else text


@cache
def say_once(rules: str) -> None:
    """A task's own rules come with each of its turns."""
    if rules:
        say(rules)


def situation(ask: Ask) -> str:
    return under(ask.picture or ask.view, ask.text.strip(", "))


def ending(end: End) -> str:
    return under(end.picture, result(end).strip(",. ") + ".")


def begins(typed: str, action: str) -> bool:
    """Whether it is the start of an action. Part of a number is another number, and a blank must be filled."""
    cuts_a_number = re.search(r"\d$", typed) and re.match(r"[.,/]?\d", action[len(typed) :])
    return bool(typed) and action.lower().startswith(typed.lower()) and not cuts_a_number and BLANK not in action


def ask_person(ask: Ask) -> str:
    """Until they type a legal action, or the start of just one."""
    say_once(ask.rules)
    while True:
        typed = input(printable(f"{situation(ask)} [{' / '.join(ask.actions)}] ", keep="\n")).strip()
        begun = [action for action in ask.actions if begins(typed, action)]
        action = read_action(typed, ask) or (begun[0] if len(begun) == 1 else None)
        if typed.casefold() in ("q", "quit", "exit") and action not in ask.actions:  # or it would fill a blank
            raise EOFError
        if action:
            return action
        problem = f"could be {' or '.join(begun)}" if begun else "is not a move here"
        say(f"{typed!r} {problem}. Type one of those in brackets, or quit.")


def begin(n: int, meta: MetaEpisode, prompter: Prompter) -> None:
    if 0 < n <= len(meta.lessons):
        say(f"The agent reflects: {prompter.chat.decode(meta.lessons[n - 1]).strip()}")
    say(f"\nEpisode {n + 1}")


def against_person(trial: Trial, task: population.Task, rng: random.Random) -> list[float]:
    """The person plays the game as an agent would, with the agent as its rival."""
    match, deal, rewards = Match(trial.game, trial.policy, trial.prompter, rng.getrandbits(62)), task.deal, []
    say(f"You move {('second', 'first')[task.seat]}, and the agent is 'he'. In its reflections, 'he' is you.")
    say("Type a move, or quit to leave.")
    if trial.settings.play.deal != "fresh" and len(task.member.deals) > 1:
        say("Each episode replays the same deal. For new cards, add --deal fresh, here and in training.")
    if not trial.prompter.reflects:
        say(f"This agent writes no reflections: it was trained with --memory {trial.settings.play.memory}.")
    for n in range(trial.settings.play.episodes):
        begin(n, match.meta, trial.prompter)
        deal = rng.choice(task.member.deals) if trial.settings.play.deal == "fresh" else deal
        seen = advance(episode := match.episode(1 - task.seat, deal, rng.getrandbits(62)), None)
        while not isinstance(seen, End):
            seen = advance(episode, ask_person(seen) if isinstance(seen, Ask) else trial.policy([seen])[0])
        say(ending(seen))
        rewards.append(seen.reward)
    return rewards


def watch(trial: Trial, task: population.Task, rng: random.Random) -> list[float]:
    meta, prompter, game = MetaEpisode(task), trial.prompter, copy(trial.game)

    def narrated(*setup: Any) -> Steps:
        begin(len(meta.rewards), meta, prompter)
        seen = advance(episode := trial.game.play(*setup), None)
        while not isinstance(seen, End):
            answer = yield seen
            if isinstance(seen, Ask):
                say_once(seen.rules)
                say(f"{situation(seen)} {answer or 'make no valid move'}")
                if prompter.think:
                    say(f"The agent thinks: {prompter.chat.decode(meta.turns[-1].reply.ids)}")
            seen = advance(episode, answer)
        say(ending(seen))
        return seen

    game.play = narrated
    say(f"The agent, which is 'you' below, meets {task.member.name}.")
    return drive([meta_episode(game, meta, prompter, Seeds.drawn(rng))], trial.policy)[0].rewards


def main(asked: tuple[PlayFlags, commands.Measuring]) -> None:
    own, settings = asked[0], asked[1].settings
    agent, game, _ = evaluation.load(asked[1])
    assert own.run
    say(summary.which_step({"step": agent.model.step, "logged_steps": len(runs.whole_lines(own.run / runs.LOGS[0]))}))
    trial, rng = evaluation.set_up(agent, game, opponents.tested(game, settings)[0], settings), random.Random(own.seed)
    [task] = population.draw_tasks(game, trial.pool, settings.tasks.seat, 1, rng)
    person = game.other_side and not own.opponent
    task = task._replace(seat=1 - task.seat) if person and own.seat else task
    if not person and not own.opponent:
        why = "it has one player" if game.SEATS == 1 else "it defines no other_side, which a person's seat needs"
        say(f"This game can only be watched: {why}.")
    say(game.RULES)
    with suppress(EOFError):
        try:
            rewards = (against_person if person else watch)(trial, task, rng)
        finally:
            print()
        say(f"{'Your' if person else 'Its'} {game.UNIT} by episode: {', '.join(f'{round(x, 2):+g}' for x in rewards)}")
