"""Opponents that are language models: a saved run (`run:FOLDER`), or snapshots of the learner (`self`).

A rival plays a meta-episode of its own, from the other seat, with its own memory and reflections.
Each side runs its own copy of the game and is told only the other's moves, so nothing hidden leaks.
A rival's requests pass through the agent's meta-episode to `drive`, and are batched per model.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Sequence
from copy import copy
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import agent as agents
import population
import runs
from config import Args
from envs import LIVE, WAIT, End, Episode, Game, Luck, advance
from errors import require
from generate import Reply, Request, Sampler, Sampling
from population import Member, Rival, Task
from rollout import MetaEpisode, Policy, meta_episode
from runner import loading

if TYPE_CHECKING:
    from torch import Tensor

    from prompts import Prompter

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

    def __init__(self, game: Game, name: str, prompter: Prompter, seed: int) -> None:
        self.game, self.name = game, name
        self.to_rival: deque = deque()  # each episode's seat, deal and luck, then the moves made against it
        self.from_rival: deque = deque()
        (view := copy(game)).play = self.rival_episode
        self.meta = MetaEpisode(Task(Member("", LIVE, 1.0), 0, 0))
        prompter = prompter.but(deal="replay", stop_at_success=False)  # the other side deals, and decides when to stop
        self.rival = meta_episode(view, self.meta, prompter, Luck(0), seed, seed // 2)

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
        require(self.from_rival, "both seats of the game yielded WAIT: one of them must be asked to move")

    def run_rival(self) -> Steps:
        """Until it needs a move or a deal from this side."""
        state = advance(self.rival, None)
        while isinstance(state, Request):
            state = advance(self.rival, (yield state._replace(player=self.name)))

    def rival_episode(self, *_: object) -> Steps:
        def wait() -> Steps:
            while not self.to_rival:
                yield WAIT

        yield from wait()
        episode = self.game.play(LIVE, *self.to_rival.popleft())
        return (yield from relay(episode, self.to_rival, self.from_rival, wait))


def age(name: str) -> int:
    """1 for `self`, 2 for `self-2`; 0 for a saved run."""
    return int(name[5:] or 1) if name.startswith("self") else 0


def snapshots_for(learner: agents.Learner, game: Game, step: int) -> list[dict[str, Tensor]]:
    """The learner's, with a new one if it is time. As many are kept as the pool names."""
    count = max(map(age, population.rivals(game, learner.args)), default=0)
    if not count or step % learner.args.snapshot_every:
        return learner.snapshots
    now = {name: p.detach().to("cpu", copy=True) for name, p in agents.trained(learner.agent.model).items()}
    return [now, *learner.snapshots][:count]


@cache
def saved(folder: Path, env: str, device: Any) -> agents.Agent:
    import checkpoint

    args = replace(Args(**runs.read_settings(folder)[0]), env=env, device=device, switch_at=0)
    return checkpoint.load_agent(folder, loading.load(args.env, args.levels, args.data, args.variants), args)


def load(name: str, own: agents.Agent, args: Args, frozen: Sequence[dict[str, Tensor]]) -> agents.Agent:
    if not age(name):
        return saved(Path(name.removeprefix("run:")), args.env, args.device)
    if not frozen:
        return own
    model = agents.twin(own.model)
    model.load_state_dict(frozen[min(age(name), len(frozen)) - 1], strict=False)
    return own._replace(model=model)


def admit(
    game: Game, policy: Policy, own: agents.Agent, args: Args, frozen: Sequence[dict[str, Tensor]] = ()
) -> tuple[Game, Policy]:
    """A game and a policy that serve the pool's rivals too, if it has any. With none `frozen`, `self` is `own`."""
    players, prompters = {"": policy}, {}
    for name in population.rivals(game, args):
        model, prompter, _ = load(name, own, args, frozen)
        players[name] = Sampler(model, Sampling(), args.cache_tokens)
        prompters[name] = prompter.but(episodes=args.episodes)
    if not prompters:
        return game, policy
    matches: WeakKeyDictionary[Luck, Match] = WeakKeyDictionary()  # each meta-episode has its own luck

    def play(opponent: Any, seat: int, deal: int, luck: Luck) -> Episode:
        if not isinstance(opponent, Rival):
            return game.play(opponent, seat, deal, luck)
        if luck not in matches:
            matches[luck] = Match(game, opponent.name, prompters[opponent.name], luck.random.getrandbits(62))
        return matches[luck].episode(seat, deal, luck.random.getrandbits(62))

    def answer(requests: list[Request]) -> list[Reply]:
        replies = {name: iter(player([r for r in requests if r.player == name])) for name, player in players.items()}
        return [next(replies[request.player]) for request in requests]

    (with_rivals := copy(game)).play = play
    return with_rivals, answer
