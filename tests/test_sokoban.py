"""Sokoban's rules, its generator, and level files as people save them."""

import json
from statistics import fmean

import pytest
from conftest import QUICK, play_out, real_data
from scipy import stats

from nanomage import eval as evaluation
from nanomage import train
from nanomage.envs import Luck
from nanomage.errors import UserError
from nanomage.games import sokoban
from nanomage.runner import flags

ONE = "#######\n#@$.  #\n#######\n"
TWO = "  ####\n###  ####\n#     $ #\n# #  #$ #\n# . .#@ #\n#########\n"
THREE = "######\n# @* #\n#  $.#\n######\n"


def saved(tmp_path, text, encoding="utf-8"):
    file = tmp_path / f"{len(list(tmp_path.iterdir()))}.txt"
    file.write_bytes(text.encode(encoding))
    return file


def solution(picture):
    """A shortest one, by a forward search that shares nothing with the game's."""
    marks = {(r, c): mark for r, row in enumerate(picture.splitlines()) for c, mark in enumerate(row.split())}
    [player], boxes, targets = (frozenset(p for p in marks if marks[p] in kind) for kind in ("@+", "$*", ".*+"))
    todo, seen = [(player, boxes, [])], set()
    for (r, c), boxes, moves in todo:
        if boxes == targets:
            return moves
        for move, dr, dc in (("up", -1, 0), ("down", 1, 0), ("left", 0, -1), ("right", 0, 1)):
            near, far = (r + dr, c + dc), (r + 2 * dr, c + 2 * dc)
            if marks[near] != "#" and (near not in boxes or (marks[far] != "#" and far not in boxes)):
                state = near, frozenset(far if box == near else box for box in boxes)
                if state not in seen:
                    seen.add(state)
                    todo.append((*state, [*moves, move]))


@pytest.mark.parametrize("boxes", [1, 2, 3])
def test_every_room_is_solvable_in_range_and_in_seven_turns(boxes):
    for deal in range(100):
        room = sokoban.generate(boxes, deal)
        moves = solution(sokoban.draw(room))
        assert len(room.boxes) == boxes and room.floor <= sokoban.INSIDE and 5 <= len(moves) <= 21
        turns = [" ".join(moves[i : i + 3]) for i in range(0, len(moves), 3)]
        *asks, end = play_out(sokoban.play(sokoban.Rooms(boxes), 0, deal, Luck(0)), turns)
        assert all(turn in ask.actions for turn, ask in zip(turns, asks, strict=True))
        assert (end.success, end.reward) == (True, pytest.approx(10 + boxes - len(moves) / 10))


def test_no_test_room_is_ever_trained_on():
    def layouts(split):
        rooms = [sokoban.generate(2, deal) for deal in sokoban.deals(sokoban.Rooms(2), split)[:600]]
        return {sokoban.draw(room._replace(boxes=frozenset(), player=0)) for room in rooms}

    train, test = layouts("train"), layouts("test")
    assert min(len(train), len(test)) > 400 and not train & test


@pytest.mark.parametrize(
    "level, turns, reward, solved",
    [
        (ONE, ["right right right"], 10.9, True),  # the first move solves it, and the others are not made
        (ONE, ["up left right"], 10.7, True),
        (ONE, [None] * 9, -0.7, False),
        (THREE, ["right"] + [None] * 6, -1.7, False),
        (THREE, ["down right"], 10.8, True),
    ],
)
def test_rewards(tmp_path, level, turns, reward, solved):
    end = play_out(sokoban.play(sokoban.Rooms(1, saved(tmp_path, level)), 0, 0, Luck(0)), turns)[-1]
    assert (end.reward, end.success) == (pytest.approx(reward), solved)


def test_the_view_is_from_where_the_player_stands(tmp_path):
    ask = next(sokoban.play(sokoban.Rooms(1, saved(tmp_path, ONE)), 0, 0, Luck(0)))
    assert ask.view == " floor=0,3 floor=0,4 target=0,2 box=0,1"
    assert "right left" in ask.actions and "up" not in ask.actions and "up" in ask.idle


@pytest.mark.parametrize(
    "text, encoding",
    [
        (f"; 1\n{TWO}; 2\n{THREE}".replace("\n", "\r\n"), "utf-8-sig"),
        (f"{TWO}\n{THREE}".replace("\n", "\r").rstrip(), "utf-8"),
        (f"Level #1\n'Café'\n{TWO}Title: #2, by me\nComment: 5$ * 3.\n{THREE}Author: @x", "cp1252"),
        (f"{TWO}\n{THREE}".replace(" ", "-"), "utf-8"),
        (f"{TWO}\n{THREE}".replace(" ", "_"), "utf-8"),
        (f"{TWO}\n{THREE}".replace("\n", " \t\n"), "utf-8"),
        (f"{TWO}\n{THREE}\n{TWO}".replace("\n", "\n    ").join(["    ", ""]), "utf-8"),
        (f"########\n# My set\n########\n\n# 1\n{TWO}# 2\n{THREE}--------\n", "utf-8"),
        (f"########\n# v1.0 #\n########\n\n# 1 #\n{TWO}\n# 2 #\n{THREE.rstrip()}\x1a", "utf-8"),
    ],
)
def test_a_file_as_people_save_it_is_the_clean_file(tmp_path, text, encoding):
    clean = sokoban.read(saved(tmp_path, f"{TWO}\n{THREE}"))
    assert len(clean) == 2 and sokoban.read(saved(tmp_path, text, encoding)) == clean


@pytest.mark.parametrize(
    "level, line, fault",
    [
        ("#####\n# $.#\n#####", 6, "0 players"),
        ("######\n#@$.@#\n######", 6, "2 players"),
        ("#######\n#@$$. #\n#######", 6, "2 boxes for 1 targets"),
        ("####\n#@*#\n####", 6, "no box to push"),
        ("#####\n#@$.#\n# ###", 8, "gap"),
        ("######\n#@$ #.\n######", 7, "walled off"),
        ("#####\n#@ .#\n#  $#\n#####", 8, "never reach"),
        ("########\n#@$$ ..#\n########", 6, "cannot be solved"),
        ("######\n#@$x.#\n#    #\n######", 7, "'x'"),
        ("6#|#@-$.#|6#", 6, "run-length"),
    ],
)
def test_an_impossible_level_is_refused_with_its_line(tmp_path, level, line, fault):
    with pytest.raises(UserError, match=f"line {line}: .*{fault}"):
        sokoban.read(saved(tmp_path, f"{ONE}\n; bad\n{level}\n"))


def test_boxoban():
    rooms = sokoban.read(real_data("boxoban/unfiltered_test_000.txt"))
    assert len(rooms) == 1000 and {len(room.boxes) for room in rooms} == {4}


def test_a_file_is_split_for_training_and_whole_for_another_run(call, tmp_path):
    file = saved(tmp_path, "\n\n".join(sokoban.draw(sokoban.generate(2, i)).replace(" ", "") for i in range(16)))
    call(train, *QUICK, "--env", "sokoban", "--levels", file, "--steps", 1, "--eval-temperature", 0, "--out", "run")

    def played(*flags):
        (out := tmp_path / "t.jsonl").unlink(missing_ok=True)
        report = json.loads(call(evaluation, "--run", "run", "--json", "--transcripts", out, *flags))
        return report["split"], [json.loads(line)["deal"] for line in out.read_text().splitlines()]

    split, held_out = played()
    (tmp_path / "copy.txt").write_text(f"; the same levels\n{file.read_text()}")
    assert (split, held_out) == played("--levels", "copy.txt") and split == "test" and 0 < len(held_out) < 8
    assert played("--split", "train") == ("train", [i for i in range(16) if i not in held_out])
    assert played("--levels", saved(tmp_path, f"{ONE}\n{TWO}\n{THREE}")) == ("all", [0, 1, 2])


def test_one_level_trains_and_is_not_called_held_out(call, tmp_path):
    assert "all deals" in call(train, *QUICK, "--env", "sokoban", "--levels", saved(tmp_path, ONE), "--steps", 1)


def test_every_class_in_a_file_is_played_whatever_the_runs_pool_was(call, refused, tmp_path):
    file = saved(
        tmp_path, "\n".join(f"{'#' * (n + 5)}\n#.$@{'*' * (n - 1)} #\n{'#' * (n + 5)}\n" for n in range(1, 11))
    )
    call(train, *QUICK, "--env", "sokoban", "--opponents", "2-box-easy", "--steps", 0, "--eval-tasks", 2, "--out", "r")
    report = json.loads(call(evaluation, "--run", "r", "--levels", file, "--tasks", 10, "--episodes", 1, "--json"))
    assert [part["meta_episodes"] for part in report["by_opponent"].values()] == [1] * 10
    assert "--split test" in refused(evaluation, "--run", "r", "--levels", saved(tmp_path, ONE), "--split", "test")


def test_a_run_whose_levels_have_moved_keeps_its_pool(call, tmp_path):
    file = saved(tmp_path, f"{ONE}\n{THREE}")
    call(train, *QUICK, "--env", "sokoban", "--levels", file, "--opponents", "2-box", "--steps", 0, "--out", "run")
    moved = file.rename(tmp_path / "moved.txt")
    args = flags.for_resuming({"resume": tmp_path / "run", "levels": moved}, tmp_path / "run").settings
    assert (args.game.levels, args.tasks.opponents) == (moved.resolve(), ("2-box",))


def test_a_levels_side_follows_from_its_content(tmp_path):
    levels = [sokoban.draw(sokoban.generate(2, i)).replace(" ", "") for i in range(80)]

    def held_out(levels):
        file = saved(tmp_path, "\n\n".join(levels))
        return {sokoban.read(file)[deal] for deal in sokoban.deals(sokoban.Rooms(2, file), "test")}

    whole = held_out(levels)
    assert 4 < len(whole) < 20 and held_out(levels[::-1]) == whole and held_out(levels[1:]) <= whole


def test_a_level_file_in_xml_is_named_as_such(refused, tmp_path):
    file = saved(tmp_path, '<?xml version="1.0"?>\n<SokobanLevels><L>#####</L></SokobanLevels>')
    assert ".slc" in refused(train, "--env", "sokoban", "--levels", file)


def test_levels_that_are_played_many_times_count_once_each(call, tmp_path):
    file = saved(tmp_path, "\n\n".join(sokoban.draw(sokoban.generate(1, i, True)).replace(" ", "") for i in range(12)))
    given = ["--model", "tiny", "--env", "sokoban", "--levels", file, "--episodes", 1, "--tasks", 360]
    report = json.loads(call(evaluation, *given, "--json", "--transcripts", "t.jsonl"))
    metas = [json.loads(line) for line in (tmp_path / "t.jsonl").read_text().splitlines()]
    means = [fmean(meta["rewards"][0] for meta in metas if meta["deal"] == deal) for deal in range(12)]
    assert report["reward_by_episode_ci"][0] == pytest.approx(
        stats.ttest_1samp(means, 0).confidence_interval(), abs=0.01
    )
    assert report["tasks"] == 12 and "360 meta-episodes on 12 tasks" in call(evaluation, *given)
