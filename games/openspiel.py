"""Any OpenSpiel game for one or two players: `--env openspiel:leduc_poker`, or `'openspiel:goofspiel(num_cards=4)'`.

An opponent is `random`, `cfr` or `mcts-N`, and may have a habit: `cfr/2/0.8` plays action 2, or the legal one
nearest to it, with chance 0.8. A deal seeds the chance nodes. Simultaneous moves are taken in turn, unseen.
"""

import random
import re
from collections import defaultdict
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pyspiel
from numpy.typing import NDArray

from envs import LIVE, WAIT, Ask, End, Episode, Luck, UserError, require

State = Any
Kind = pyspiel.GameType
MOST_MOVES = 400  # by the players. A longer game ends there, with its returns so far
MOST_ACTIONS = 5000  # in one turn
LONGEST_VIEW = 400  # characters of an information state
LEAKY = ("repeated_leduc_poker",)  # between hands, its information state is the whole state
SMALL_TREE = 30_000  # states, up to which CFR+ and the yardsticks are computed
SHORT_GAME = 100  # moves, up to which the pool has MCTS
# Always raising is so good a start that, with the usual exploration, the tiny model never looks at its card.
# And the gradient is mostly noise, so larger steps would bury the weights in it.
LEDUC_TINY: dict[str, Any] = {"explore": 0.3, "explore_floor": 0.3, "optimizer": "muon", "lr": 5e-4, "lr_floor": 0.1}
LEDUC_TINY |= {"episodes": 10, "memory_size": 9, "reflection_tokens": 8, "gamma_step": 1.0, "betas": (0.9, 0.99)}
LEDUC_TINY |= {"groups": 48, "minibatch": 1000, "steps": 300, "cache_tokens": 262144, "eval_tasks": 512}


class Player(NamedTuple):
    base: str
    habit: int = 0
    chance: float = 0.0


class Bridge:
    def __init__(self, game: Any) -> None:
        kind = game.get_type()
        self.title, self.seats = kind.long_name, game.num_players()
        self.at_once = kind.dynamics == Kind.Dynamics.SIMULTANEOUS
        self.hides = kind.information == Kind.Information.IMPERFECT_INFORMATION
        self.has_chance = kind.chance_mode != Kind.ChanceMode.DETERMINISTIC
        self.is_contest = kind.utility in (Kind.Utility.ZERO_SUM, Kind.Utility.CONSTANT_SUM)
        self.recalls, self.observes = kind.provides_information_state_string, kind.provides_observation_string
        self.game = pyspiel.convert_to_turn_based(game) if self.at_once else game
        # A search sees the whole state, so it may play only where nothing is hidden.
        self.can_search = not (self.hides or self.at_once) and kind.reward_model == Kind.RewardModel.TERMINAL

    def play(self, opponent: Player, seat: int, deal: int, luck: Luck) -> Episode:
        """An invalid action plays the first legal one."""
        state, dealer, moves = self.game.new_initial_state(), random.Random(deal), 0
        news: list[str] = []
        while not state.is_terminal() and moves < MOST_MOVES:
            mover = state.current_player()
            if state.is_chance_node():
                [action] = dealer.choices(*zip(*state.chance_outcomes(), strict=True))
            elif mover == seat:
                unseen = int(self.at_once and seat == 1)  # his last move was made together with this one
                shown, news = news[: len(news) - unseen], news[len(news) - unseen :]
                names, view = self.names(state), self.view(state, seat)
                answer = yield Ask(
                    "".join(shown) + " you", tuple(names), view or state.information_state_string(), view
                )
                action = names.get(answer or "", state.legal_actions()[0])
            elif opponent is LIVE:
                action = self.names(state).get((yield WAIT) or "", state.legal_actions()[0])
            else:
                action = self.move(opponent, state, luck)
            if mover != seat:
                news.append(self.told(state, action, seat))
            moves += mover >= 0
            state.apply_action(action)
        returns = state.returns()
        won = returns[seat] > min(returns) if self.is_contest else returns[seat] >= self.game.max_utility()
        return End("".join(news) + self.ending(state, seat), returns[seat], won)

    # The words. Where anything is hidden, the agent reads only what OpenSpiel says that its seat knows.

    def names(self, state: State) -> dict[str, int]:
        legal, mover = state.legal_actions(), state.current_player()
        require(0 < len(legal) <= MOST_ACTIONS, f"a turn of {self.title} has {len(legal)} legal actions")
        words = [" ".join(state.action_to_string(mover, action).replace("...", "").split()) for action in legal]
        if not all(words) or len(set(words)) < len(words):
            words = [f"{word} #{action}".strip() for word, action in zip(words, legal, strict=True)]
        return dict(zip(words, legal, strict=True))

    def view(self, state: State, seat: int) -> str:
        """The board; or all that the seat has seen, if that is more and is not too long to show at every turn."""
        recalled = state.information_state_string(seat) if self.hides and self.recalls else ""
        if self.observes and not (self.seats == 2 and 0 < len(recalled) <= LONGEST_VIEW):
            return f"\n{state.observation_string(seat).rstrip()}\n"
        return f"\n{(recalled if self.hides else str(state)).rstrip()}\n"

    def told(self, state: State, action: int, seat: int) -> str:
        """Of a move that is not the agent's."""
        who = "chance" if state.is_chance_node() else "he"
        return "" if self.hides else f"; {who} {state.action_to_string(state.current_player(), action)};"

    def ending(self, state: State, seat: int) -> str:
        return f".{self.view(state, seat)}" if self.hides else "."

    # The opponents

    def opponent(self, name: str) -> Player:
        found = re.fullmatch(r"(random|cfr|mcts-[1-9]\d{0,5})(?:/(\d+)/(1|1\.0*|0?\.\d+))?", name.strip().lower())
        if not found:
            raise UserError(f"unknown opponent {name!r}: use random, cfr or mcts-100, or with a habit, random/2/0.8")
        require(found[1] != "cfr" or self.is_small, f"{self.title} is too large for the opponent {name}")
        require(self.can_search or "mcts" not in found[1], f"{name} needs open, alternate moves and a final reward")
        return Player(found[1], int(found[2] or 0), float(found[3] or 0))

    def pools(self) -> dict[str, Any]:
        """The best player that is quick enough, a random one, and both with habits."""
        is_short = self.can_search and self.game.max_game_length() <= SHORT_GAME
        best = "cfr" if self.is_small else "mcts-10" if is_short else "random"
        seen = sorted(
            {action for state in self.some_states if state.current_player() >= 0 for action in state.legal_actions()}
        )
        habits = dict.fromkeys([seen[0], seen[len(seen) // 2], seen[-1]])
        kinds = [f"{best}/{{}}/0.8", "random/{}/0.5"]
        names = list(dict.fromkeys([best, "random", *(kind.format(habit) for kind, habit in product(kinds, habits))]))
        return {
            "pool": lambda size: names[:size],
            "opponent": self.opponent,
            "HELD_OUT": (*(f"{best}/{habit}/0.4" for habit in habits), *["mcts-100"] * (best == "mcts-10")),
            "VALIDATION": tuple(f"random/{habit}/0.7" for habit in habits),
        }

    def odds(self, player: Player, state: State) -> list[float]:
        """Of each legal action, for a player who does not search."""
        legal = state.legal_actions()
        base = self.equilibrium[state.information_state_string()] if player.base == "cfr" else {}
        usual = nearest(legal, player.habit)
        return [(1 - player.chance) * base.get(a, 1 / len(legal)) + player.chance * (a == usual) for a in legal]

    def move(self, player: Player, state: State, luck: Luck) -> int:
        if not player.base.startswith("mcts"):
            return state.legal_actions()[luck.pick(self.odds(player, state))]
        if luck.pick((1 - player.chance, player.chance)):
            return nearest(state.legal_actions(), player.habit)
        seed, simulations = luck.below(2**31), max(2, int(player.base.removeprefix("mcts-")))
        playouts = pyspiel.RandomRolloutEvaluator(1, seed)
        return pyspiel.MCTSBot(self.game, playouts, 1.4, simulations, 1000, True, seed, False).step(state)

    @cached_property
    def equilibrium(self) -> dict[str, dict[int, float]]:
        solver = pyspiel.CFRPlusSolver(self.game)
        for _ in range(100):
            solver.evaluate_and_update_policy()
        return {seen: dict(odds) for seen, odds in solver.tabular_average_policy().policy_table().items()}

    @cached_property
    def some_states(self) -> list[State]:
        """Those of one random game, with the moves that it passed over."""
        rng, states = random.Random(0), [self.game.new_initial_state()]
        while not states[-1].is_terminal() and len(states) < MOST_MOVES:
            states.append(states[-1].child(rng.choice(states[-1].legal_actions())))
        return states

    @cached_property
    def is_small(self) -> bool:
        """Whether the whole tree can be walked, and each player's knowledge in it is named."""
        if not self.recalls or len(self.some_states) > 40:
            return False
        todo = [self.game.new_initial_state()]
        for visited in range(SMALL_TREE):
            if not todo:
                return True
            state = todo.pop()
            if visited + len(todo) + len(state.legal_actions()) > SMALL_TREE:
                break
            todo += map(state.child, state.legal_actions())
        return False

    # Yardsticks, for evaluation only

    def yardsticks(
        self, opponents: list[Player], weights: list[float], seats: list[int], episodes: int, fresh: bool
    ) -> dict[str, float]:
        """The best reply to the pool, and the best if told the opponent. A replayed deal can be worth more."""
        if not self.is_small or any(player.base.startswith("mcts") for player in opponents):
            return {}
        prior = np.array(weights) / sum(weights)
        beliefs = np.vstack([prior, np.diag(prior)])  # the pool, and then each opponent alone
        start = [(self.game.new_initial_state(), np.ones(len(prior)))]
        values = np.mean([self.best_reply(start, seat, opponents, beliefs) for seat in seats], 0)
        is_a_bound = self.seats == 2 and (fresh or not self.has_chance)
        return {"memoryless": values[0]} | ({"knowing": values[1:].sum()} if is_a_bound else {})

    def best_reply(
        self, worlds: list[tuple[State, NDArray]], seat: int, pool: list[Player], beliefs: NDArray
    ) -> NDArray:
        """Its value under each belief. A world is a state, and the chance of reaching it against each opponent."""
        value, alike, todo = np.zeros(len(beliefs)), defaultdict(list), list(worlds)
        while todo:
            state, reach = todo.pop()
            if state.is_terminal():
                value += beliefs @ reach * state.returns()[seat]
            elif state.is_chance_node():
                todo += [(state.child(action), reach * chance) for action, chance in state.chance_outcomes()]
            elif state.current_player() == seat:
                alike[state.information_state_string()].append((state, reach))
            else:
                odds = np.array([self.odds(player, state) for player in pool]).T
                todo += [(state.child(a), reach * p) for a, p in zip(state.legal_actions(), odds, strict=True)]
        for own in alike.values():  # the agent cannot tell these apart, so it must play them alike
            replies = [[(state.child(a), reach) for state, reach in own] for a in own[0][0].legal_actions()]
            value += np.max([self.best_reply(after, seat, pool, beliefs) for after in replies], 0)
        return value


class Leduc(Bridge):
    """Its log reads: `Queen: you check, he bets, you call. Board king: you bet, he calls. He shows Jack.`"""

    RULES = (
        "Play Leduc poker against one opponent, with two each of Jack, Queen and King. Each antes 1 and gets a card. "
        "Bets are 2, and then 4 once a board card is shown, with one raise a round. A pair beats any high card. "
        "Learn how he plays, and win the last hand."
    )
    CARDS = ("Jack", "Jack", "Queen", "Queen", "King", "King")

    def names(self, state: State) -> dict[str, int]:
        words = ("fold", "call", "raise") if 0 in state.legal_actions() else ("", "check", "bet")
        return {words[action]: action for action in state.legal_actions()}

    def view(self, state: State, seat: int) -> str:
        return ""

    def told(self, state: State, action: int, seat: int) -> str:
        dealt = len(state.history())
        if not state.is_chance_node():
            opens = not (state.round2() if state.round() == 2 else state.round1())
            [word] = [word for word, own in self.names(state).items() if own == action]
            closes = action == 0 or (action == 1 and not opens)
            return f"{'' if opens else ','} he {word}s{'' if closes else ','}"
        if dealt >= 2:
            return f". Board {self.CARDS[action].lower()}:"  # to the tiny model, another word than its own card
        return f" {self.CARDS[action]}:" if dealt == seat else ""

    def ending(self, state: State, seat: int) -> str:
        folded = state.history()[-1] == 0
        return "." if folded else f". He shows {self.CARDS[state.private_card(1 - seat)]}."


def nearest(legal: list[int], action: int) -> int:
    return min(legal, key=lambda each: abs(each - action))


def load(name: str) -> Any:
    """OpenSpiel prints its own errors at length, so the common ones are found first."""
    kinds, short = {kind.short_name: kind for kind in pyspiel.registered_games()}, name.partition("(")[0].strip()
    require(short in kinds, f"OpenSpiel has no game {short!r}: name one of pyspiel.registered_names()")
    kind, known = kinds[short], ", ".join(kinds[short].parameter_specification) or "none"
    require(kind.default_loadable or "(" in name, f"{short} needs parameters, as in {short}(NAME=VALUE): {known}")
    require(short not in LEAKY, f"{short} shows a player the cards that his opponent folded")
    require(not kind.action_structs_only, f"{short} does not list its legal actions")
    require(kind.dynamics != Kind.Dynamics.MEAN_FIELD, f"{short} is a mean-field game, with no single opponent")
    require(
        kind.chance_mode != Kind.ChanceMode.SAMPLED_STOCHASTIC, f"{short} rolls its own dice, which a deal cannot fix"
    )
    try:
        given = pyspiel.game_parameters_from_string(name)
        for key in given.keys() - kind.parameter_specification.keys() - {"name"}:
            raise UserError(f"{short} has no parameter {key}: it has {known}")
        return pyspiel.load_game(name)
    except pyspiel.SpielError as error:
        raise UserError(f"OpenSpiel cannot load {name}: {error}") from None


def from_name(name: str) -> dict[str, Any]:
    game = load(name)
    count, kind = game.num_players(), game.get_type()
    advice = ": add (players=2)" if kind.min_num_players <= 2 and "players" in kind.parameter_specification else ""
    require(count <= 2, f"{name} has {count} players, and nanomage plays one or two{advice}")
    is_leduc = game.get_parameters() == pyspiel.load_game("leduc_poker").get_parameters()
    bridge = (Leduc if is_leduc else Bridge)(game)
    require(bridge.observes or bridge.recalls or not bridge.hides, f"{name} does not say what a player may see")
    aim = (
        "Learn how he plays, and win the last game." if count == 2 else "Learn from each try, and do best in the last."
    )
    names: dict[str, Any] = {
        "RULES": Leduc.RULES if is_leduc else f"Play {bridge.title}{' against one opponent' * (count == 2)}. {aim}",
        "play": bridge.play,
        "yardsticks": bridge.yardsticks,
        "TINY": LEDUC_TINY if is_leduc else {},
        "SEATS": count,
        "DEALS": 2**30 if bridge.has_chance else 1,
        "DEFAULTS": {"groups": 32, "group_size": 4}
        if bridge.is_small
        else {"groups": 4, "group_size": 4, "eval_tasks": 32},
    }
    if count == 1:
        return names | {"OPPONENTS": {"solo": Player("random")}}
    names["DEFAULTS"] |= {"rescale": False} | ({"deal": "fresh"} if bridge.has_chance else {})
    return names | bridge.pools() | {"other_side": lambda deal: deal}
