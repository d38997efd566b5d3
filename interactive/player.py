"""Playing meta-episodes that print readably, and asking for single moves."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .. import advantage, population
from .. import eval as evaluation
from ..engine.batching import drive
from ..envs import Ask
from ..errors import printable, require
from ..rollout import Seeds, Turn, act
from ..runner import commands, metrics, opponents
from ..runner.arguments import EvalFlags
from ..runner.guard import checked_ask


@dataclass
class Move:
    """A turn of the model's, as text."""

    kind: str  # "action" or "reflection"
    episode: int  # from 0
    prompt: str
    reply: str
    advantage: float

    def __repr__(self) -> str:
        return printable(f"episode {self.episode + 1}  {self.kind:10}  {self.advantage:+.3f}  {self.reply.strip()}")


@dataclass
class Played:
    """A meta-episode, as text."""

    opponent: str
    rewards: list[float]
    logs: list[str]
    lessons: list[str]
    turns: list[Move]
    story: str  # the logs and the lessons together

    def __repr__(self) -> str:
        return "\n".join([self.story, "", f"{'':11}{'turn':11}{'advantage':9} reply", *map(repr, self.turns)])


class Player:
    def __init__(self, **flags: Any) -> None:
        """Takes eval.py's flags, such as `run="runs/a"`, or `model="tiny"` for an untrained one."""
        asked = commands.for_measuring(commands.from_python(EvalFlags, flags))
        self.agent, self.game, _ = evaluation.load(asked)
        self.settings = asked.settings

    def play(self, opponent: str | None = None, seed: int = 0) -> Played:
        """One meta-episode. Its advantages are against the others of its group."""
        return self.play_group(opponent, seed)[0]

    def play_group(self, opponent: str | None = None, seed: int = 0) -> list[Played]:
        """A group of meta-episodes on one task, sampled and scored as in a step of training."""
        as_trained = {f"eval_{name}": value for name, value in vars(self.settings.sampling).items()}
        settings, rng = self.settings.but(**as_trained, eval_episodes=0, eval_split="train"), random.Random(int(seed))
        if opponent:
            settings = settings.but(opponents=(opponent,), join=(), weights=(), switch_at=0)
        trial = evaluation.set_up(self.agent, self.game, opponents.tested(self.game, settings)[0], settings)
        [task] = population.draw_tasks(self.game, trial.pool, settings.tasks.seat, 1, rng)
        group = drive([trial.start(task, Seeds.drawn(rng)) for _ in range(settings.tasks.group_size)], trial.policy)
        [group], _ = advantage.score([group], {}, settings.credit)
        decode, played = self.agent.chat.decode, []
        for meta in group:
            turns = [Move(t.kind, t.episode, decode(t.prompt), decode(t.reply.ids), t.advantage) for t in meta.turns]
            logs, lessons = list(map(decode, meta.logs)), list(map(decode, meta.lessons))
            story = metrics.story(meta, self.agent.chat)
            played.append(Played(task.member.name, meta.rewards, logs, lessons, turns, story))
        return played

    def move(
        self, text: str, actions: tuple[str, ...], logs: Sequence[str] = (), lessons: Sequence[str] = (), view: str = ""
    ) -> str | None:
        """Its action after `text`, as it is evaluated, given what it remembers of earlier episodes. None is invalid."""
        trial = evaluation.set_up(self.agent, self.game, [], self.settings.but(opponents=(), join=()))
        prompter = trial.prompter
        for name, given in (("log", logs), ("lesson", lessons)):
            is_list = isinstance(given, list | tuple) and all(isinstance(each, str) for each in given)
            require(is_list, f"{name}s must be a list, with a string for each episode")
            require(not given or name in prompter.needs, f"--memory {prompter.play.memory} remembers no {name}s")
        count = max(len(logs), len(lessons))

        def words(texts: Sequence[str], n: int) -> tuple[int, ...]:
            return prompter.chat.encode(" " + texts[n].strip(" ")) if n < len(texts) else ()

        memory = [prompter.remembered(n, words(logs, n), words(lessons, n)) for n in range(count)]
        ask = checked_ask(Ask(text, actions, view=view))
        prompt, _ = prompter.prompt(memory[-prompter.play.memory_size :], count, [words([text], 0)], ask)
        return drive([act(Turn("action", count, prompt), ask, prompter, 0)], trial.policy)[0][0].action
