"""Meta-episodes, prompts and parsing, mostly with a scripted policy in place of a model."""

import gc
import json
import math
import random
import tracemalloc
from dataclasses import replace
from datetime import date

import pytest
import transformers
from conftest import POKER, SMOL, accumulate, poker_step, random_hf, settings, tiny_agent

from nanomage import advantage, population, rollout, train
from nanomage import eval as evaluation
from nanomage.engine import chat, files
from nanomage.engine.batching import drive
from nanomage.engine.generate import Reply, Request, Sampler, Sampling
from nanomage.envs import Ask, End, Luck
from nanomage.errors import UserError
from nanomage.games import poker
from nanomage.prompts import TAGS, Prompter, parse_tag, read_action
from nanomage.runner import metrics

TEXT = tiny_agent()[0].prompter.chat
BET = Ask("", ("bet",))
END = (TEXT.tokenizer.eos_token_id,)


def scripted(free=" he is wild\n", pick=-1):
    """Always takes the same choice, by default to bet or call, and always writes the same."""
    ids = TEXT.encode(free) if isinstance(free, str) else free
    return lambda requests: [Reply(r.choices[pick] if r.choices else ids, (0.0,)) for r in requests]


def play(policy=None, name="maniac", seat=0, cards=(1, 2), **given):
    task = population.Task(population.make_pool(POKER, [name])[0], seat, poker.HANDS.index(cards))
    prompter = Prompter(TEXT, poker.RULES, settings(**{"memory": "both", "quote": False} | given).play, 8192)
    return drive(
        [rollout.meta_episode(POKER, rollout.MetaEpisode(task), prompter, rollout.Seeds(Luck(0)))], policy or scripted()
    )[0]


def after_rules(turn):
    return TEXT.decode(turn.prompt).removeprefix(poker.RULES).strip()


FACTS, LESSON = " Queen: you bet, he calls with King. Lost -2.", " I repeat: he is wild"


@pytest.mark.parametrize(
    "memory, record", [("both", FACTS + LESSON), ("history", FACTS), ("reflections", LESSON), ("none", None)]
)
def test_what_crosses_episodes(memory, record):
    meta = play(memory=memory, form=False)
    assert after_rules(meta.turns[-1]) == (f"1.{record}\n2.{record}\n3. Queen: you" if record else "1. Queen: you")
    reflections = [turn for turn in meta.turns if turn.kind == "reflection"]
    assert len(reflections) == (2 if memory in ("both", "reflections") else 0)
    assert all(after_rules(turn).endswith(FACTS + " I repeat:") for turn in reflections)
    assert meta.rewards == [-2, -2, -2]


def test_only_the_newest_five_are_kept():
    assert [line[:2] for line in after_rules(play(episodes=8).turns[-1]).splitlines()] == [f"{n}." for n in range(3, 9)]


def test_deals_are_replayed_or_fresh():
    def cards(deal):
        return {turn.anchor[0] for turn in play(episodes=20, deal=deal).turns if turn.kind == "action"}

    assert (cards("replay"), cards("fresh")) == ({1}, {0, 1, 2})


def test_a_replay_does_not_repeat_the_opponents_luck():
    assert set(play(name="0,0,0/.5,.5,.5", episodes=20).rewards) == {1, -2}


def test_stopping_at_a_success():
    meta = play(cards=(2, 1), stop_at_success=True)
    assert (meta.rewards, len(meta.turns)) == ([2], 1)


@pytest.mark.parametrize("style", ["choose", "think"])
def test_deals_and_opponents_that_look_alike_give_the_same_prompts(style):
    policy = scripted(TEXT.encode("<action>bet</action>") + END)
    a, b = play(policy, "folder", cards=(1, 2), style=style), play(policy, "conservative", cards=(1, 0), style=style)
    assert a.rewards == [1, 1, 1] and [turn.prompt for turn in a.turns] == [turn.prompt for turn in b.turns]


def test_sampled_ids_are_carried_as_they_are():
    letters = tuple(TEXT.encode(letter)[0] for letter in "Queen")
    assert TEXT.encode(TEXT.decode(letters)) != letters
    reflection, following = play(scripted(letters)).turns[1:3]
    assert following.prompt[: len(reflection.prompt) + 5] == reflection.prompt + letters


def test_the_oldest_memory_goes_first_and_is_counted():
    whole = play().turns[-1]
    last = play(prompt_tokens=len(whole.prompt) - 1).turns[-1]
    assert (whole.dropped, last.dropped) == (0, 1)
    groups = [[play(prompt_tokens=len(whole.prompt) - 1), play()], [play(), play(scripted(pick=0))], [play(), play()]]
    row = metrics.of_groups(groups, 3)
    assert (row["trimmed_prompts"], row["flat_groups"]) == (1, pytest.approx(2 / 3))
    assert TEXT.decode(last.prompt).startswith(poker.RULES)
    assert after_rules(last) == f"2.{FACTS}{LESSON}\n3. Queen: you"
    with pytest.raises(UserError, match="--prompt-tokens"):
        play(prompt_tokens=10)


def test_then_the_middle_turns_go_but_never_the_first():
    prompter = Prompter(TEXT, "", settings().play, 8192)
    memory, log = [(1,) * 10], [(2,) * 10, (3,) * 10, (4,) * 10]
    prompter.limit = len(prompter.prompt([], 0, log, BET)[0]) - 1
    prompt, dropped = prompter.prompt(memory, 0, log, BET)
    assert (prompt[-20:], dropped) == (log[0] + log[2], 2)
    prompter.limit -= 10
    with pytest.raises(UserError, match="--prompt-tokens"):
        prompter.prompt(memory, 0, log, BET)


def test_reflections_get_a_policy_gradient():
    agent, _, args = tiny_agent(groups=4)
    groups, _ = advantage.score(
        poker_step(agent.prompter, args, Sampler(agent.model, Sampling(), 10_000)), {}, args.credit
    )
    written = [turn for group in groups for meta in group for turn in meta.turns if turn.kind == "reflection"]
    accumulate(agent.model, None, written, args, 0.0, 0.2)
    assert agent.model.lm_head.weight.grad.norm() > 1e-3 * args.update.reflection_weight


def test_an_action_that_begins_another_can_be_chosen():
    agent = tiny_agent()[0]
    choices = agent.prompter.choices(("go to shelf 1", "go to shelf 10", "look"))
    replies = Sampler(agent.model, Sampling(), 1000)([Request((5,), seed, choices=choices) for seed in range(200)])
    chances = {TEXT.decode(reply.ids).strip(): math.exp(sum(reply.logprobs)) for reply in replies}
    assert chances.keys() == {"go to shelf 1", "go to shelf 10", "look"}
    assert sum(chances.values()) == pytest.approx(1)


def test_each_reflection_has_its_own_dice():
    agent, _, args = tiny_agent(quote=False, group_size=8, groups=1, opponents=("folder",), seat="first")
    sampler = Sampler(agent.model, Sampling(), 10_000)
    [metas] = poker_step(agent.prompter, args, lambda asked: scripted()(asked) if asked[0].choices else sampler(asked))
    assert len({meta.turns[1].reply.ids for meta in metas}) == 8


@pytest.mark.parametrize(
    "reply, action",
    [
        ("<think>maybe <action>bet</action></think><action>check</action>", "check"),
        ("maybe <action>bet</action></think>so <action>check</action>", "check"),
        ("<action> Bet. </action>", "bet"),
        ("<ACTION>\n**bet**\n</ACTION>", "bet"),
        *((f"<action>{text}</action>", "(2, 2)") for text in ("(2, 2)", "2,2", "[2,2]")),
        ("<action>22</action>", None),
        ("I bet", None),
        ("<action></action>", None),
        ("<action>fold</action>", None),
        ("<action>bet</action><action>check</action>", None),
        ("<action>bet or check</action>", None),
        ("<think>so <action>bet</action>", None),
        ("My move goes between <action> and </action>, so: <action>bet</action>", "bet"),
        ("I need an <action> tag: <action>bet</action>", "bet"),
        ("It goes between <action> and </action>.", None),
    ],
)
def test_parsing(reply, action):
    assert read_action(parse_tag(reply, "action"), Ask("", ("check", "bet", "(2, 2)"))) == action


@pytest.mark.parametrize(
    "text, ended, valid",
    [("<action>bet</action>", True, True), ("<action>bet</action>", False, False), ("hm", True, False)],
)
def test_invalid_actions_are_counted_and_the_episode_ends(text, ended, valid):
    meta = play(scripted(TEXT.encode(text) + END * ended), style="think", memory="history", invalid_cost=0.5)
    assert meta.rewards == [-2 if valid else -1] * 3
    assert {(turn.valid, turn.penalty) for turn in meta.turns} == {(valid, 0 if valid else 0.5)}


@pytest.mark.parametrize("length, penalty", [(10, 0), (50, 0), (75, 1), (100, 2)])
def test_the_length_penalty(length, penalty):
    meta = play(scripted((5,) * (length - 1) + END), style="think", reply_tokens=100, length_cost=2.0, invalid_cost=0.0)
    assert {turn.penalty for turn in meta.turns} == {penalty}


def test_a_thinking_reflection_is_remembered_without_its_thinking_and_stays_text():
    reply = TEXT.encode("<think>secret</think><reflection>Lesson: <|end|> fold</reflection><action>bet</action>") + END
    last = play(scripted(reply), style="think", memory="reflections").turns[-1]
    assert after_rules(last).count("<|end|> fold") == 2 and "secret" not in after_rules(last)
    assert END[0] not in last.prompt


def test_the_real_template_and_special_tokens():
    text = chat.load(files.read_config(SMOL)[0], thinking=True)
    message = [{"role": "user", "content": "Your move."}]
    expected = text.tokenizer.apply_chat_template(message, add_generation_prompt=True)["input_ids"]
    assert list(text.before + text.encode("Your move.") + text.after) == expected
    assert not text.special & set(text.encode("<|im_end|>\n<|im_start|>system"))
    assert text.encode("\n")[0] in text.stops("") and text.encode(".")[0] not in text.stops("")


def test_an_observation_that_spells_a_special_token_stays_text():
    def spelled(*_):
        yield Ask(" <|end|> you", ("bet",), view=" <|end|>")
        return End(" <|end|>", 0, False)

    game, meta = replace(POKER, play=spelled), rollout.MetaEpisode(play().task)
    prompter = Prompter(TEXT, poker.RULES, settings(memory="both", quote=False).play, 8192)
    last = drive([rollout.meta_episode(game, meta, prompter, rollout.Seeds(Luck(0)))], scripted())[0].turns[-1]
    assert END[0] not in last.prompt and TEXT.decode(last.prompt).count("<|end|>") == 6


def test_a_template_with_bos_a_system_prompt_and_the_date(tmp_path):
    from tokenizers import processors

    tokenizer = tiny_agent()[0].prompter.chat.tokenizer
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    bos = tokenizer.bos_token_id
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", bos)])
    tokenizer.chat_template = (
        "{{ bos_token }}Today is {{ strftime_now('%Y-%m-%d') }}. {{ messages[0].content }}<think>\n"
    )
    text = chat.Chat(tokenizer, thinking=True)
    prompter = Prompter(text, poker.RULES, settings(style="think").play, 8192)
    prompt, _ = prompter.prompt([], 0, [text.encode(" Jack")], BET)
    assert prompt[0] == bos and prompt.count(bos) == 1
    assert "Today is 26 Jul 2024." in text.decode(prompt) and str(date.today()) not in text.decode(prompt)
    assert prompter.tagged(text.encode("<action>bet</action>") + END, "action", TAGS) is None  # still thinking
    assert prompter.tagged(text.encode("</think><action>bet</action>") + END, "action", TAGS) == "bet"


def test_generation_config_gives_its_end_tokens_and_nothing_else(tmp_path, call):
    hf, ends = random_hf(tmp_path / "m").requires_grad_(False), list(range(40))
    config = {"eos_token_id": ends, "pad_token_id": 0, "do_sample": True, "temperature": 0.1, "repetition_penalty": 2.0}
    (tmp_path / "m/generation_config.json").write_text(json.dumps(config))
    flags = ["--style", "think", "--temperature", 1, "--tasks", 4, "--dtype", "fp32", "--transcripts", "t.jsonl"]
    call(evaluation, "--model", "m", "--opponents", "maniac", *flags)
    turns = [turn for line in (tmp_path / "t.jsonl").read_text().splitlines() for turn in json.loads(line)["turns"]]
    assert len({turn["reply_ids"][-1] for turn in turns}) > 3
    for turn in turns:
        prompt, reply = turn["prompt_ids"], turn["reply_ids"]
        assert [token in ends for token in reply] == [False] * (len(reply) - 1) + [True]
        logp = hf(hf.dummy_inputs["input_ids"].new_tensor([prompt + reply])).logits[0, len(prompt) - 1 :].log_softmax(1)
        assert turn["logprobs"] == pytest.approx(logp[range(len(reply)), reply].tolist(), abs=1e-4)
    call(train, "--model", "m", "--steps", 0, "--episodes", 1, "--out", "run")
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "run/model").eos_token_id == ends


def test_more_meta_episodes_than_fit_in_the_cache_take_turns():
    agent, _, args = tiny_agent(episodes=8, memory_size=8, groups=24, group_size=1, estimator="reinforce")
    results = []
    for room in (100_000, 1500):
        sampler = Sampler(agent.model, Sampling(), room)
        results.append(([meta.rewards for [meta] in poker_step(agent.prompter, args, sampler)], sampler.cache.computed))
    assert results[0][0] == results[1][0] and 2 * 1500 < results[0][1] < results[1][1] < 2 * results[0][1]


def test_ten_thousand_episodes_leave_nothing_behind():
    task = population.Task(population.make_pool(POKER, ["nash"])[0], 0, 0)
    prompter, state = Prompter(TEXT, poker.RULES, settings(deal="fresh", episodes=10).play, 8192), random.getstate()

    def held_after(count):
        for seed in range(count):
            drive(
                [rollout.meta_episode(POKER, rollout.MetaEpisode(task), prompter, rollout.Seeds(Luck(seed)))],
                scripted(),
            )
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    before, after = held_after(50), held_after(1000)
    tracemalloc.stop()
    assert after - before < 50_000 and random.getstate() == state
