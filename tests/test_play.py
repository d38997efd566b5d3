"""play.py: a person against the agent, and watching it."""

import io
import os
import pty
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest
from conftest import QUICK, ROOT

from nanomage import play, train
from nanomage.envs import Ask
from nanomage.runner import flags


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("play") / "run"
    train.run(flags.for_new_run({"model": "tiny", "steps": 0, "out": folder}), quiet=True)
    return folder


def test_a_whole_game_with_mistakes_and_reflections(call, run, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("raise\n\n" + " Bet. \nCALL\n" * 3))
    printed = call(play, "--run", run, "--seed", 0, "--seat", "first")
    assert "'raise' is not a move" in printed and printed.count("The agent reflects:") == 2
    results = re.findall(r"(?:Won|Lost) ([+-]\d)", re.sub("The agent reflects:.*", "", printed))
    assert len(results) == 3 and f"Your chips by episode: {', '.join(results)}" in printed
    assert len(set(re.findall(r"(\w+): you \[", printed))) == 1


@pytest.mark.parametrize("typed", ["", "quit\n"])
def test_leaving_early(call, run, monkeypatch, typed):
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    assert "Episode 2" not in call(play, "--run", run)


def test_quit_does_not_fill_a_blank(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("quit\n4\n"))
    with pytest.raises(EOFError):
        play.ask_person(Ask(" you", ("...",)))


def test_the_start_of_one_action_is_enough(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("1,\n2,\n(1, 3)\n"))
    assert [play.ask_person(Ask(" you", ("1,1", "1,3", "2,2"))) for _ in range(2)] == ["2,2", "1,3"]


def test_watching(call, refused, run, monkeypatch):
    monkeypatch.setattr("nanomage.engine.chat.Chat.decode", lambda *_: "\x1b[2J")
    printed = call(play, "--run", run, "--opponent", "folder", "--episodes", 4, "--seed", 1)
    assert printed.count("The agent reflects: \\x1b[2J") == 3 and "\x1b" not in printed and "Its chips" in printed
    assert "shark" in refused(play, "--run", run, "--opponent", "shark") and "--run" in refused(play)


def test_a_one_player_game_is_watched(call):
    call(train, *QUICK, "--env", "probe", "--steps", 0, "--out", "probe")
    printed = call(play, "--run", "probe")
    assert printed.count("you take") == 3 and "only be watched: it has one player" in printed


def test_a_person_gets_new_cards_from_an_agent_that_trained_on_either_deal(call, monkeypatch):
    call(train, *QUICK, "--deal", "either", "--steps", 0, "--pop-size", 1, "--out", "run")
    monkeypatch.setattr("sys.stdin", io.StringIO("bet\ncall\n" * 20))
    printed = call(play, "--run", "run", "--seed", 0, "--seat", "first", "--episodes", 8)
    assert len(set(re.findall(r"(\w+): you \[", printed))) > 1 and "replays" not in printed


def test_the_last_board_shows_how_the_game_ended(call):
    call(train, *QUICK, "--env", "tictactoe", "--steps", 0, "--eval-tasks", 4, "--out", "t")
    printed = call(play, "--run", "t", "--opponent", "perfect", "--seat", "second", "--episodes", 1, "--seed", 0)
    marks = "".join(re.findall(r"row\d=(...)", printed)[-3:])
    his = {3 * int(row) + int(column) - 4 for row, column in re.findall(r"X=(\d),(\d)", printed)}
    assert len(his) >= 3 and his == {cell for cell, mark in enumerate(marks) if mark == "X"}


def test_ctrl_c_at_a_terminal(run):
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [sys.executable, ROOT / "play.py", "--run", run],
        **dict.fromkeys(("stdin", "stdout"), theirs),
        stderr=subprocess.STDOUT,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        os.close(theirs)
        shown = b""
        while b"] " not in shown:
            shown += os.read(ours, 4096)
        time.sleep(0.5)  # Python does not see a signal that falls between its prompt and its read
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(60)
        process.kill()
    os.close(ours)
    assert process.returncode == 130  # a traceback would end it by the signal


@pytest.mark.parametrize(
    "typed, actions",
    [("1", ("10", "2")), ("shelf 1", ("shelf 12", "x")), (".5", ("5", "1")), ("5", ("5.5", "1")), ("1", ("1/2", "2"))],
)
def test_a_person_never_gets_another_move(monkeypatch, typed, actions):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{typed}\n{actions[1]}\n"))
    assert play.ask_person(Ask(" you", actions)) == actions[1]
