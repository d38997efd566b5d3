import numpy as np
import pytest
from conftest import play_out
from scipy import ndimage

from nanomage.envs import Luck
from nanomage.games import minesweeper as game

BLOCK = np.ones((3, 3), int)


def laid(monkeypatch, *mines, start):
    cells = [game.CELLS[name] for name in mines]
    board = tuple(game.MINE if i in cells else sum(m in near for m in cells) for i, near in enumerate(game.AROUND))
    monkeypatch.setattr(game, "generate", lambda *_: (board, game.opened_by(board, game.CELLS[start])))
    return game.play(len(mines), 0, 0, Luck(0))


@pytest.mark.parametrize("mines", [3, 5])
def test_boards_and_floods_agree_with_scipy(mines):
    for deal in range(300):
        board, opened = game.generate(mines, deal)
        grid = np.reshape(board, (6, 6))
        is_mine = grid == game.MINE
        assert is_mine.sum() == mines and 0 < len(opened) < 36 - mines and not is_mine.flat[list(opened)].any()
        assert (grid == ndimage.convolve(is_mine * 1, BLOCK, mode="constant"))[~is_mine].all()
        regions = ndimage.label(grid == 0, BLOCK)[0]
        for cell in np.flatnonzero(grid == 0)[::7]:
            flood = ndimage.binary_dilation(regions == regions.flat[cell], BLOCK)
            assert game.opened_by(board, cell) == set(np.flatnonzero(flood))


def test_no_test_layout_is_ever_trained_on():
    train, test = ({game.generate(3, deal)[0] for deal in game.deals(3, split)[:3000]} for split in ("train", "test"))
    assert len(train) > 2000 and len(test) > 700 and not train & test


@pytest.mark.parametrize(
    "actions, reward, won",
    [
        (["1,2"], -0.1, False),
        (["2,2", "2,1"], 0.5 - 0.1, False),
        (["6,6", "2,1"], 2 - 0.1, False),
        (["6,6", "1,1"], 2 + 10, True),
        (["1,3", None, "2,1"], -1 - 1 - 0.1, False),
        ([None] * 9, -7, False),
    ],
)
def test_rewards(monkeypatch, actions, reward, won):
    end = play_out(laid(monkeypatch, "1,2", "2,1", start="1,3"), actions)[-1]
    assert (end.reward, end.success) == (pytest.approx(reward), won)


def test_boards_that_look_alike_show_the_same(monkeypatch):
    one, other = (play_out(laid(monkeypatch, "1,2", far, start="1,1"), ["2,1"]) for far in ("6,6", "4,5"))
    assert one == other and "1,2" in one[-1].actions and "2,1" not in one[-1].actions
