"""WebShop's pages and scores on a small shop, and its goals on the real one."""

import json
import random
from itertools import product

import pytest
from conftest import play_out, real_data, small_shop

from nanomage import train
from nanomage.envs import End, Luck
from nanomage.games import webshop
from nanomage.runner import loading


@pytest.fixture
def shop(tmp_path):
    return webshop.shop(small_shop(tmp_path))


def episode(folder, deal=0):
    return webshop.play((folder, "fashion"), 0, deal, Luck(0))


def test_each_real_goal_is_met_by_its_own_product():
    store = webshop.shop(real_data("webshop"))
    goals = [
        webshop.draw_goal([each], random.Random(0))._replace(options=dict(zip(each.options, values, strict=True)))
        for products in store.goals.values()
        for each in products
        for values in product(*each.options.values())
    ]
    assert len(goals) == 6910 and len({goal.product.asin for goal in goals}) == 415
    assert [goal for goal in goals if webshop.score(goal, goal.product, goal.options) != 1] == []


def test_real_goals_can_be_found_and_bought_through_the_pages():
    folder = real_data("webshop")
    store, game = webshop.shop(folder), loading.by_name("webshop", None, folder)
    bought = {0: set(), 1: set()}
    for name, deal in product(game.pool(8), range(60)):
        goal = webshop.draw_goal(store.goals[name, deal % 2], random.Random(deal))
        rank = store.search(goal.product.title).index(goal.product)
        buttons = {target: label for label, target in webshop.item_page(goal.product, "")[1].items()}
        clicks = [rank + 1, *(buttons[option] for option in goal.options.items()), "buy now"]
        actions = [f"search[{goal.product.title}]", *(f"click[{click}]" for click in clicks)]
        assert play_out(game.play(game.opponent(name), 0, deal, Luck(0)), actions)[-1] == End(".", 1, True, "Scored")
        bought[deal % 2].add(goal.product.asin)
    assert not bought[0] & bought[1]


@pytest.mark.parametrize(
    "changes, options, expected",
    [
        ({}, {"color": "navy blue", "size": "small"}, 1),
        ({}, {"color": "sky blue"}, 4 / 5),  # the same base colour, and no size
        ({}, {"color": "red", "size": "large"}, 3 / 5),
        ({"price": 30.01}, {}, 2 / 5),
        ({"attributes": ["wash machine"]}, {}, 2 / 5),
        ({"attributes": [], "features": "Long Sleeve"}, {}, 2 / 5),
        ({"title": "Garden Hose"}, {}, 0),
        ({"title": "Shirt"}, {}, 3 / 5),  # one noun of five, and the same query
        ({"title": "Shirt", "query": "hose"}, {}, 3 / 5),  # or two levels of category
        ({"title": "Shirt", "query": "hose", "levels": {"Clothing"}}, {}, 0.5 * 3 / 5),
    ],
)
def test_scores(shop, changes, options, expected):
    goal = webshop.Goal(shop.products[0], {"color": "navy blue", "size": "small"}, 30)
    assert webshop.score(goal, goal.product._replace(**changes), options) == pytest.approx(expected)


def test_a_title_with_under_a_tenth_in_common(shop):
    wanted = shop.products[0]._replace(title=" ".join(letter * 3 for letter in "abcdefghijk"))
    assert webshop.same_type(wanted, wanted._replace(title="aaa")) == 0.1


def test_prices_and_search(shop):
    assert [each.price for each in shop.products[:3]] == [12.5, 100, 1299] and 5 <= shop.products[3].price <= 9
    assert shop.search("model7, please")[0] is shop.products[7] and len(shop.search("the SHIRT")) == 50
    assert shop.search("the") == shop.search("") == shop.search("zebra") == []


def test_the_pages(tmp_path):
    clicks = ["next >"] * 4 + ["< prev", "2", "features", "< prev", "small", "< prev", "back to search"]
    _, first, *pages, end = play_out(episode(small_shop(tmp_path)), ["search[shirt]", *(f"click[{x}]" for x in clicks)])
    assert "Page 1 of 5" in first.text and "click[< prev]" not in first.actions
    assert "Page 5 of 5" in pages[3].text and "click[next >]" not in pages[3].actions
    assert "Soft" in pages[6].text and "(as above)" in pages[7].text and pages[7].picture in pages[5].text
    assert (
        pages[9].picture in pages[2].text and "Page 4" in pages[9].picture and (end.reward, end.success) == (0, False)
    )


def test_the_goal_is_the_same_after_a_purchase(tmp_path):
    folder, actions = small_shop(tmp_path), ["search[shirt]", "click[1]", "click[small]", "click[buy now]"]
    first = play_out(episode(folder), actions)
    assert first[-1].reward > 0 and play_out(episode(folder), actions) == first


@pytest.mark.parametrize("content", ["[1, 2", "{}", json.dumps([{"asin": "A"}])])
def test_a_damaged_file_gets_one_line(tmp_path, refused, content):
    (small_shop(tmp_path) / "items_shuffle_1000.json").write_text(content)
    assert "items_shuffle_1000.json" in refused(train, "--env", "webshop", "--data", tmp_path / "shop")


def test_no_test_product_is_ever_trained_on(tmp_path, monkeypatch):
    game, asked = loading.by_name("webshop", None, small_shop(tmp_path)), []
    draw_goal, opponent = webshop.draw_goal, game.opponent("fashion")
    monkeypatch.setattr(
        webshop, "draw_goal", lambda among, rng: asked[-1].update(map(id, among)) or draw_goal(among, rng)
    )
    for split in ("train", "test"):
        asked.append(set())
        for deal in game.deals(opponent, split)[:20]:
            next(game.play(opponent, 0, deal, Luck(0)))
    assert all(asked) and len(asked[0] | asked[1]) == sum(map(len, asked)) == 60


def test_the_file_in_use_is_named_and_one_too_large_or_not_in_utf8_is_refused(call, refused, tmp_path, monkeypatch):
    given = ["--env", "webshop", "--data", small_shop(tmp_path), "--model", "tiny", "--steps", 0, "--eval-tasks", 1]
    file = tmp_path / "shop/items_shuffle_1000.json"
    assert f"reading {file}" in call(train, *given)
    file.write_bytes(file.read_text().replace("Soft", "Caf\xe9").encode("cp1252"))
    line = refused(train, *given)
    assert "UTF-8" in line and len(line) < 300
    monkeypatch.setattr(webshop, "MOST_BYTES", 1000)
    assert "too large" in refused(train, *given)
