"""What the model reads is the game's text, and what is read from it is the move that it meant."""

import random
from dataclasses import replace

import pytest
import transformers
from conftest import POKER, SMOL, resolve, settings, tiny_agent
from test_games import tasks_of
from test_rollout import END, TEXT, scripted
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from nanomage import rollout
from nanomage.engine import chat
from nanomage.engine.batching import drive
from nanomage.envs import Ask, End, Luck, advance
from nanomage.games import poker
from nanomage.prompts import REFLECTION_FORM, Prompter, answer_form, parse_tag, read_action
from nanomage.runner import loading

MOVES = ["3+4", "3-4", "3*4", "3/4", "34", "3.4", "3,4", "-3,4", "3,-4", "5", ".5", "-5", "0.5", "5!", "5%", "$5", "1"]
MOVES += ["R", "R'", "R2", "a<b", "a>b", "c", "c++", "c#", "<", ">", "=", "?", "...!", "(1+2)*3", "1+2*3", "e4", "e4+"]
MOVES += ["go to shelf 1", "go to shelf 10", "a_b", "ab", "का", "की", "é", "e", "↑", "↓"]


def respelled(move, rng):
    for _ in range(rng.randrange(3)):
        move = rng.choice([" {} ", "**{}**", '"{}"', "`{}`", "{}\n"]).format(move)
    return rng.choice([str.upper, str.lower, str])(move) + rng.choice(["", "", "."])


def test_no_spelling_is_read_as_another_move():
    rng = random.Random(0)
    for _ in range(3000):
        meant, legal = rng.choice(MOVES), tuple(rng.sample(MOVES, rng.randrange(2, len(MOVES))))
        assert read_action(respelled(meant, rng), Ask("", legal)) == (meant if meant in legal else None)


@pytest.mark.parametrize(
    "text, legal, move",
    [
        ("3 - 4", ("3+4", "3-4"), "3-4"),
        ("3, -4", ("3+4", "3-4"), None),
        (",5", ("5", "1"), None),
        ("B", ("b", "B"), "B"),
        ("0,1", ("(0,1)", "[0,1]"), None),
        ("[0, 1]", ("(0,1)", "[0,1]"), "[0,1]"),
        ("1,5", ("1 5", "1.5"), None),
        ("1,000", ("1 000", "1000"), None),
        ("(0,1)", ("[0,1]", "[0,1)"), None),
        ("n!", ("n", "2n"), None),
        ("Bet!", ("check", "bet"), "bet"),
        ("search[...]", ("search[...]",), None),
    ],
)
def test_close_spellings(text, legal, move):
    assert read_action(text, Ask("", legal)) == move


def test_a_reply_may_repeat_the_question():
    form = answer_form(Ask("", ("check", "bet")))
    assert parse_tag(f"I must answer with {form}. <action>bet</action>", "action", form) == "bet"
    assert parse_tag(form, "action", form) is parse_tag("between <action> and </action>", "action") is None
    assert parse_tag("between `<action>` and `</action>`: <action>and</action>", "action") == "and"
    assert parse_tag(REFLECTION_FORM, "reflection", REFLECTION_FORM) is None


def tokenizer_of(kind):
    if kind == "byte-level":
        return transformers.AutoTokenizer.from_pretrained(SMOL)
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{i:02X}>" for i in range(256)), "▁", *map(chr, range(33, 127)), "▁y"]
    vocab, merges = {piece: i for i, piece in enumerate(pieces)}, [("▁", "y")]
    if kind == "prefix space":
        own = Tokenizer.from_str(TEXT.plain.to_str())
        own.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    else:
        own = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        own.decoder = decoders.Sequence(steps)
    if kind == "metaspace":
        own.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    if kind == "prepend":
        own.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    template = "[INST] {{ messages[0].content }} [/INST]"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=own, eos_token="</s>", chat_template=template)


@pytest.mark.parametrize("kind", ["byte-level", "prefix space", "metaspace", "prepend"])
def test_a_prompt_decodes_to_its_text(kind):
    tokenizer, rng = tokenizer_of(kind), random.Random(0)
    text = chat.Chat(tokenizer)
    for _ in range(200):
        parts = ["".join(rng.choices([" ", "\n", ",", "you", "é", "1", "."], k=rng.randrange(4))) for _ in range(5)]
        ids = text.opening("Go" + parts[0]) + sum(map(text.encode, parts[1:]), ()) + text.after
        shown = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        assert shown.lstrip(" ") == text.render("Go" + "".join(parts))
        assert [text.decode(text.encode(part)) for part in parts] == parts


@pytest.mark.parametrize("style", ["choose", "think"])
def test_a_template_that_always_opens_the_thinking_is_closed_unless_thinking_is_on(style):
    tokenizer = tiny_agent()[0].prompter.chat.tokenizer
    tokenizer.chat_template = "{{ messages[0].content }}<think>\n\n"
    text = chat.Chat(tokenizer)
    prompt = Prompter(text, "Rules.", settings(style=style).play, 8192).prompt(
        [], 0, [text.encode(" go")], Ask("", ("a",))
    )[0]
    assert text.decode(prompt).count("<think>\n</think>\n\n") == 1 and not text.opens_thinking


def test_thinking_is_off_unless_asked_for_and_then_has_room_to_end():
    brief, long = resolve({"style": "think"}), resolve({"style": "think", "thinking": True})
    assert not brief.play.thinking and long.play.reply_tokens >= 4096 and long.test.eval_temperature > 0
    assert (
        resolve({"preset": "paper"}).play.thinking and not resolve({"preset": "paper", "thinking": False}).play.thinking
    )


def played(game, task, policy, **given):
    prompter = Prompter(TEXT, game.RULES, settings(**given).play, 8192)
    return drive([rollout.meta_episode(game, rollout.MetaEpisode(task), prompter, rollout.Seeds(Luck(0)))], policy)[0]


@pytest.mark.parametrize("env", ["sokoban", "tictactoe", "minesweeper"])
@pytest.mark.parametrize("style", ["choose", "think"])
def test_a_reflection_sees_the_boards_of_its_episode(env, style):
    (game, [task]), boards = tasks_of({"env": env}, 1), []

    def watched(*setup):
        episode, action = game.play(*setup), None
        while isinstance(seen := advance(episode, action), Ask):
            boards.append(seen.picture.strip() if style == "think" else seen.view)
            action = (yield seen) or seen.actions[0]
        return seen

    given = dict(env=env, style=style, memory="reflections", episodes=2, stop_at_success=False)
    meta = played(replace(game, play=watched), task, scripted(END), **given)
    reflection = next(i for i, turn in enumerate(meta.turns) if turn.kind == "reflection")
    assert reflection and all(board in TEXT.decode(meta.turns[reflection].prompt) for board in boards[:reflection])


def test_a_game_can_call_a_filled_blank_invalid_and_no_mark_of_it_is_lost():
    guesses = []

    def guess(*_):
        guesses.append((yield Ask(" you", ("guess[...]",))))
        return End(".", 0, False, invalid=guesses[-1] != "guess[c++]")

    text, task = chat.Chat(tokenizer_of("byte-level")), tasks_of({}, 1)[1][0]
    for words, valid in [("c++]", True), ("java]", False)]:
        prompter = Prompter(text, "", settings(episodes=1).play, 8192)
        play = rollout.meta_episode(
            replace(POKER, play=guess), rollout.MetaEpisode(task), prompter, rollout.Seeds(Luck(0))
        )
        [turn] = drive([play], scripted(text.encode(words)))[0].turns
        assert (guesses[-1], turn.valid, turn.penalty) == (f"guess[{words}", valid, 0 if valid else 0.5)


def test_under_the_paper_preset_a_player_who_never_answers_never_wins():
    args = resolve({"preset": "paper"})
    game = loading.by_name("poker", variants=args.variants)
    for task in tasks_of({"opponents": ("folder",)}, 12)[1]:
        meta = played(game, task, scripted(END), preset="paper", episodes=1)
        assert (meta.rewards, meta.successes, len(meta.turns)) == ([0], [False], poker.TURNS)


def test_the_paper_presets_prompts():
    game, task = loading.by_name("sokoban", variants=("paper",)), tasks_of({"env": "sokoban"}, 1)[1][0]
    prompt = TEXT.decode(played(game, task, scripted(END), env="sokoban", preset="paper").turns[0].prompt)
    assert "step by step" in prompt and "has failed" in prompt
    assert not [words for words in ("box=", "in the last", "briefly", "; ") if words in prompt]
