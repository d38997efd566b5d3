"""Opponents that are language models: a saved run (`run:FOLDER`), or snapshots of the learner (`self`).

A rival plays a meta-episode of its own, from the other seat, with its own memory and reflections.
Each side runs its own copy of the game and is told only the other's moves, so nothing hidden leaks.
A rival's requests pass through the agent's meta-episode to `drive`, and are batched per model.
"""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from copy import copy
from functools import lru_cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from ..config import Settings
from ..engine.generate import Policy, Request, Sampler, Sampling
from ..envs import LIVE, WAIT, End, Episode, Game, Luck, advance
from ..errors import GameError
from ..population import Member, Task
from ..prompts import Prompter
from ..rollout import MetaEpisode, Seeds, meta_episode
from ..runner import checkpoint, loading, runs
from ..runner.agent import Agent, Learner, Record, trained, twin
from ..runner.metrics import TakeStep
from ..runner.opponents import Rival, rivals

Steps = Generator[Any, Any, Any]


def relay(episode: Episode, inbox: deque, outbox: deque, wait: Callable[[], Steps]) -> Steps:
    """One side's episode, with its moves posted to the other side and the other's fed in."""
    action = None
    while not isinstance(seen := advance(episode, action), End):
        if seen is WAIT:
            yield from wait()
            action = inbox.popleft()
        else:
            outbox.append(action := (yield seen))
    return seen


class Match:
    """A model that sits across the table for one meta-episode. `meta` is its own record of it."""

    def __init__(self, game: Game, player: Policy, prompter: Prompter, seed: int) -> None:
        self.game, self.player = game, player
        self.to_rival: deque = deque()  # each episode's seat, deal and luck, then the moves made against it
        self.from_rival: deque = deque()
        (view := copy(game)).play = self.rival_episode
        self.meta = MetaEpisode(Task(Member("", LIVE, 1.0), 0, 0))
        prompter = prompter.but(deal="replay", stop_at_success=False)  # the other side deals, and decides when to stop
        self.rival = meta_episode(view, self.meta, prompter, Seeds(Luck(0), seed, seed // 2))

    def episode(self, seat: int, deal: int, seed: int) -> Steps:
        """An episode against the rival. Besides Asks, it yields the rival's Requests."""
        assert self.game.other_side
        self.to_rival.append((1 - seat, self.game.other_side(deal), Luck(seed)))
        episode = self.game.play(LIVE, seat, deal, Luck(seed))
        end = yield from relay(episode, self.from_rival, self.to_rival, self.await_move)
        yield from self.run_rival()  # to the end of its own copy, and through its reflection
        return end

    def await_move(self) -> Steps:
        if not self.from_rival:
            yield from self.run_rival()
        if not self.from_rival:
            raise GameError(f"{self.game.source}: both seats yielded WAIT, and one of them must be asked to move")

    def run_rival(self) -> Steps:
        """Until it needs a move or a deal from this side."""
        state = advance(self.rival, None)
        while isinstance(state, Request):
            state = advance(self.rival, (yield state._replace(player=self.player)))

    def rival_episode(self, *_: object) -> Steps:
        def wait() -> Steps:
            while not self.to_rival:
                yield WAIT

        yield from wait()
        episode = self.game.play(LIVE, *self.to_rival.popleft())
        return (yield from relay(episode, self.to_rival, self.from_rival, wait))


def admitted(take_step: TakeStep) -> TakeStep:
    """The same step in a pool with models in it. It takes a snapshot if it is time, and keeps as many as are named."""

    def step_with_rivals(learner: Learner, game: Game, step: int) -> tuple[Record, Record]:
        snapshots, tasks = learner.snapshots, learner.settings.tasks
        count = max(rival.age for rival in rivals(game, tasks))
        if count and step % tasks.snapshot_every == 0:
            now = {name: p.detach().to("cpu", copy=True) for name, p in trained(learner.agent.model).items()}
            snapshots = [now, *snapshots][:count]
        result = take_step(learner, admit(game, learner.agent, learner.settings, snapshots), step)
        learner.snapshots = snapshots  # only now, in case the game fails and the step is taken again
        return result

    return step_with_rivals


@lru_cache(16)
def saved(folder: Path, written: int, env: str, device: str) -> tuple[Agent, Prompter]:
    """A run's agent, with its own memory and style. It is read again only if it has been `written` since."""
    settings = Settings.of(runs.read_settings(folder)[0]).but(env=env, device=device)
    agent = checkpoint.load_agent(folder, game := loading.load(settings), settings)
    return agent, agent.prompter(game, settings.play)


def load(
    rival: Rival, own: Agent, game: Game, settings: Settings, frozen: Sequence[dict[str, Tensor]]
) -> tuple[Agent, Prompter]:
    if rival.folder:
        runs.check_has_model(rival.folder)
        return saved(rival.folder, rival.folder.stat().st_mtime_ns, settings.game.env, settings.hardware.device)
    if frozen:
        own = own._replace(model=twin(own.model))
        own.model.load_state_dict(frozen[min(rival.age, len(frozen)) - 1], strict=False)
    return own, own.prompter(game, settings.play)


def admit(game: Game, own: Agent, settings: Settings, frozen: Sequence[dict[str, Tensor]] = ()) -> Game:
    """The game with the pool's rivals in it, if there are any. With none `frozen`, `self` is `own`."""
    seated = {}
    for rival in rivals(game, settings.tasks):
        agent, prompter = load(rival, own, game, settings, frozen)
        sampler = Sampler(agent.model, Sampling(), settings.hardware.cache_tokens)
        seated[rival] = sampler, prompter.but(episodes=settings.play.episodes)
    matches: WeakKeyDictionary[Luck, Match] = WeakKeyDictionary()  # each meta-episode has its own luck

    def play(opponent: Any, seat: int, deal: int, luck: Luck) -> Episode:
        if not isinstance(opponent, Rival):
            return game.play(opponent, seat, deal, luck)
        if luck not in matches:
            matches[luck] = Match(game, *seated[opponent], luck.random.getrandbits(62))
        return matches[luck].episode(seat, deal, luck.random.getrandbits(62))

    (with_rivals := copy(game)).play = play
    return with_rivals
