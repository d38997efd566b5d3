"""WebShop, in process: search a shop, choose a product and its options, and buy it. The reward is its score, 0 to 1.

A class of tasks is a product category. A quarter of the products are goals only in evaluation.
Where it departs from the original: a result is clicked by its rank, not by its ASIN; titles in a list are cut
short; and a title's nouns are its words of three letters or more, less stop words, where the original asks spaCy.
"""

import json
import random
import re
from collections import Counter
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from envs import BLANK, Ask, End, Episode, Luck, UserError, belongs, require, seeds

RULES = (
    "You are in a web shop. Search, click a product, click the options that the instruction asks for, and buy it, "
    "all within twelve turns. Learn from each try. An example of the form:\n"
    "Find me hand made coffee mugs with large handle, and price lower than 20 dollars.\n"
    "Action: search[hand made coffee mugs with large handle]\nAction: click[2]\nAction: click[buy now]"
)
UNIT = "score"
TURNS, KEPT, PER_PAGE, TITLE_WORDS = 12, 50, 10, 8

DEFAULTS: dict[str, Any] = {"groups": 3, "group_size": 3, "minibatch": 48, "lr": 4e-5, "frozen": 0.0, "steps": 12}
DEFAULTS |= {"stop_at_success": True, "eval_tasks": 32}
DEFAULTS |= {"returns": "cumulative", "gamma_traj": 0.2, "gamma_step": 0.8, "anchor": "across", "explore": 0.05}
DEFAULTS |= {"reflection_weight": 0.1, "token_budget": 2048}
PAPER = {"groups": 8, "prompt_tokens": 8192, "reply_tokens": 1024, "success_only": True, "reward_scale": 10.0}
PAPER |= {"length_cost": 0.0, "kl": 0.0}

PAPER_RULES = (
    "You are in a web shop, and must buy what the instruction asks for within twelve turns. On the search page, the "
    "action is search[your words]. On any other, it is click[a button in brackets]: a product's number opens its "
    "page, where you click each option that is asked for, and then buy now. "
    "You have several tries, and play stops when you buy the right thing, so any earlier try below has failed."
)
VARIANTS = {"paper": {"RULES": PAPER_RULES}}

GET_DATA = (
    "give --data a folder with items_shuffle_1000.json and items_ins_v2_1000.json, "
    "from huggingface.co/datasets/YWZBrandon/webshop-data"
)
MOST_BYTES = 500_000_000  # of products. The full set's 5.5 GB would take 33 GB of memory
# The base names that the original reduces an option to, if it holds one.
COLOURS = """
alabaster apricot aqua ash asphalt azure banana beige black blue blush bordeaux bronze brown burgundy camel camo
caramel champagne charcoal cheetah chestnut chocolate christmas coffee cognac copper coral cranberry cream crystal
dark denim eggplant elephant espresso fuchsia gold granite grape graphite grass gray green grey heather indigo ivory
ivy khaki lavender lemon leopard light lilac lime magenta maroon mauve merlot midnight mint mocha multicolor mushroom
mustard natural navy nude olive orange peach pewter pink plum purple rainbow red rose royal rust sand sapphire
seashell silver skull slate steel stone stonewash sunflower tan taupe teal tiger turquoise violet walnut wheat white
wine yellow
""".split()  # noqa: SIM905


class Product(NamedTuple):
    asin: str
    title: str
    description: str
    features: str
    rating: object
    price: float
    options: dict[str, list[str]]
    attributes: list[str]
    category: str
    query: str
    levels: set[str]  # of its product_category
    instruction: str | None  # of the goals that ask for it
    wanted: list[str]  # the attributes that the instruction names


class Goal(NamedTuple):
    product: Product
    options: dict[str, str]
    limit: int


class Shop:
    def __init__(self, folder: Path) -> None:
        import bm25s

        items = min(folder.glob("items_shuffle*.json"), key=lambda file: file.stat().st_size, default=None)
        require(items, f"--data {folder} has no WebShop products: {GET_DATA}")
        assert items
        size = items.stat().st_size
        require(size <= MOST_BYTES, f"{items} is too large to hold in memory ({size / 1e9:.1f} GB): {GET_DATA}")
        self.files = files = [items, items.with_name(items.name.replace("items_shuffle", "items_ins_v2"))]
        require(files[1].is_file(), f"{files[1]} is missing: {GET_DATA}")
        try:
            listed, notes = map(read_json, files)
            distinct = {item["asin"]: item for item in listed}
            self.products = [product(item, notes.get(asin, {})) for asin, item in distinct.items()]
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{files[0]} or {files[1].name} is not in WebShop's format: {error!r}") from error
        self.goals: dict[tuple[str, int], list[Product]] = {}  # by category, and 1 if held out
        for each in self.products:
            if each.instruction:
                self.goals.setdefault((each.category, int(belongs(each.asin, 1, one_in=4))), []).append(each)
        require(self.goals, f"{files[1]} has no instructions for the products of {items.name}")
        self.index = bm25s.BM25(k1=0.9, b=0.4)  # the original's, which are Pyserini's defaults
        texts = ([p.title, p.description, p.features, *map(" ".join, p.options.values())] for p in self.products)
        self.index.index([words(" ".join(parts)) for parts in texts], show_progress=False)

    def search(self, query: str) -> list[Product]:
        if not (terms := [word for word in words(query) if word in self.index.vocab_dict]):
            return []
        scores = self.index.get_scores(terms)
        found = scores.nonzero()[0]
        return [self.products[i] for i in found[(-scores[found]).argsort(kind="stable")[:KEPT]]]


shop = cache(Shop)


def read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise UserError(f"{file} is not JSON in UTF-8: {error}") from error


def words(text: str) -> list[str]:
    return [word for word in re.findall(r"\w+", text.lower()) if word not in stop_words()]


@cache
def stop_words() -> frozenset[str]:
    from bm25s.stopwords import STOPWORDS_EN

    return frozenset(STOPWORDS_EN)


def product(item: dict[str, Any], note: dict[str, Any]) -> Product:
    """A range of prices is settled once, at random, and no price counts as 100."""
    prices = [float(x.replace(",", "")) for x in re.findall(r"\$(\d[\d,]*\.?\d*)", item.get("pricing") or "")] or [100]
    features = item["small_description"] or ""
    options = {
        name.lower(): [value["value"].strip().replace("/", " | ").lower() for value in values]
        for name, values in (item["customization_options"] or {}).items()
        if values
    }
    return Product(
        item["asin"],
        item["name"],
        item["full_description"] or "",
        features if isinstance(features, str) else " ".join(features),
        item.get("average_rating"),
        round(random.Random(item["asin"]).uniform(prices[0], prices[:2][-1]), 2),
        dict(sorted(options.items())),
        note.get("attributes", []),
        item["category"],
        item["query"].lower().strip(),
        {level.strip() for level in item["product_category"].split("\u203a")},
        note.get("instruction"),
        note.get("instruction_attributes", []),
    )


def from_data(folder: Path | None) -> dict[str, Any]:
    require(find_spec("bm25s") and find_spec("rapidfuzz"), "--env webshop needs its extra: pip install '.[webshop]'")
    require(folder, f"--env webshop needs its products: {GET_DATA}")
    shop.cache_clear()  # the files may have been edited since this process last read them
    goals = shop(folder).goals
    counts = Counter(each.category for products in goals.values() for each in products)

    def deals(opponent: tuple[Path, str], split: Any) -> range:
        """A small shop may have a category on one side of the split alone."""
        sides = [
            side for side in ("train", "test") if (opponent[1], side == "test") in goals and split in (side, "all")
        ]
        return seeds(opponent, split if len(sides) == 2 else sides[0]) if sides else range(0)  # type: ignore[arg-type]

    categories = {name: (folder, name) for name in sorted(counts)}
    return {"OPPONENTS": categories, "WEIGHTS": counts, "deals": deals, "FILES": shop(folder).files}


# Goals and their scores ---------------------------------------------------------------------------


def draw_goal(products: list[Product], rng: random.Random) -> Goal:
    """Each product is as likely as the next, however many combinations its options have."""
    wanted = rng.choice(products)
    options = {name: rng.choice(values) for name, values in wanted.options.items()}
    return Goal(wanted, options, 10 * (int(wanted.price // 10) + rng.randint(2, 4)))


def instruction(goal: Goal) -> str:
    options = ", and ".join(f"{name}: {value}" for name, value in goal.options.items())
    return f"{goal.product.instruction}{options and ' with '}{options}, and price lower than {goal.limit} dollars"


def score(goal: Goal, bought: Product, options: dict[str, str]) -> float:
    text = f"{bought.title}\n{bought.features}\n{bought.description}".lower()
    met = sum(wanted in text or any(alike(wanted, has) for has in bought.attributes) for wanted in goal.product.wanted)
    met += sum(any(alike(base(wanted), base(has)) for has in options.values()) for wanted in goal.options.values())
    met += bought.price <= goal.limit
    return same_type(goal.product, bought) * met / (len(goal.product.wanted) + len(goal.options) + 1)


def alike(a: str, b: str) -> bool:
    from rapidfuzz import fuzz, utils

    return a == b or fuzz.token_set_ratio(a, b, processor=utils.default_process) > 85


@lru_cache(4096)
def base(option: str) -> str:
    return next((colour for colour in COLOURS if colour in option), option)


def same_type(wanted: Product, bought: Product) -> float:
    nouns, offered = ({word for word in words(p.title) if len(word) > 2 and word.isalpha()} for p in (wanted, bought))
    share = len(nouns & offered) / len(nouns) if nouns else 0.2
    if share < 0.1:
        return 0.1 if share else 0.0
    return 1.0 if share > 0.2 or wanted.query == bought.query or len(wanted.levels & bought.levels) >= 2 else 0.5


# Pages --------------------------------------------------------------------------------------------


def play(opponent: tuple[Path, str], seat: int, deal: int, luck: Luck) -> Episode:
    """A page enters the log once. On coming back to it, the log has only its first line."""
    store = shop(opponent[0])
    goal = draw_goal(store.goals[opponent[1], deal % 2], random.Random(deal))
    found: list[Product] | None = None
    item: Product | None = None
    chosen: dict[str, str] = {}
    page, tab, news, shown = 0, "", f" {instruction(goal)}.", {""}
    for _ in range(TURNS):
        text, buttons = ("", {}) if found is None else item_page(item, tab) if item else results(found, page)
        actions = tuple(f"click[{name}]" for name in buttons) or (f"search[{BLANK}]",)
        if text not in shown:
            news += f"\n{text}"
        elif text:
            news += f"\n{short(text.splitlines()[0], 4)} (as above)"
        action = yield Ask(f"{news}\nAction:", actions, (text, *chosen.items()), picture=text * (text in shown))
        shown.add(text)
        news, typed = "", (action or "").partition("[")[2][:-1]
        if action is None:
            continue
        if found is None:
            found, page = store.search(typed), 0
        elif isinstance(target := buttons[typed], Product):
            item, chosen = target, {}
        elif target:
            chosen[target[0]] = target[1]
        elif typed == "buy now" and item:
            reward = score(goal, item, chosen)
            return End(".", reward, reward == 1, "Scored")
        elif typed == "back to search":
            found, item, tab = None, None, ""
        elif item:
            item, tab = (item if tab else None, "") if typed == "< prev" else (item, typed)
        else:
            page += 1 if typed == "next >" else -1
    return End(", and bought nothing.", 0, False, "Scored")


def short(text: str, most: int = TITLE_WORDS) -> str:
    return " ".join(text.split()[:most])


def results(found: list[Product], page: int) -> tuple[str, dict[str, Any]]:
    """A page's text, and what each of its buttons leads to."""
    shown = {str(i + 1): each for i, each in enumerate(found[page * PER_PAGE : (page + 1) * PER_PAGE])}
    links = ["< prev"] * (page > 0) + ["next >"] * ((page + 1) * PER_PAGE < len(found)) + ["back to search"]
    lines = "".join(f"\n[{rank}] {short(each.title)} ${each.price:.2f}" for rank, each in shown.items())
    heading = f"Page {page + 1} of {-(-len(found) // PER_PAGE)}:" if found else "No results."
    return f"{heading}{lines}\n{labels(links)}", shown | dict.fromkeys(links)


def item_page(item: Product, tab: str) -> tuple[str, dict[str, Any]]:
    tabs = {"description": item.description, "features": item.features, "reviews": f"Rating {item.rating or 'none'}"}
    back = ["< prev", "back to search"]
    if tab:
        return f"{tab.title()}: {short(tabs[tab], 100)}\n{labels(back)}", dict.fromkeys(back)
    links = [*tabs, *back, "buy now"]
    buttons: dict[str, Any] = dict.fromkeys(links)
    lines = [f"{item.title} ${item.price:.2f}"]
    for name, values in item.options.items():
        # Two options may offer the same value, and each must still be a button.
        own = {value if value not in buttons else f"{name}: {value}": (name, value) for value in values}
        lines.append(f"{name}: {labels(list(own))}")
        buttons |= own
    return "\n".join([*lines, labels(links)]), buttons


def labels(names: list[str]) -> str:
    return " ".join(f"[{name}]" for name in names)
