"""The sampler, against transformers run on one row at a time."""

import math
import random

import pytest
import torch
from conftest import DEVICES, POKER, hf_logits, load_ours, random_hf, settings
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from nanomage.engine import cache, generate
from nanomage.engine.generate import Request, Sampler, Sampling
from nanomage.errors import UserError
from nanomage.runner import agent as agents

STOP = frozenset(range(12))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, random_hf(folder).requires_grad_(False)


def expected_logprobs(hf, prompt, ids, sampling):
    logits = hf_logits(hf, prompt + ids[:-1])[len(prompt) - 1 :]
    logits = TemperatureLogitsWarper(sampling.temperature or 1.0)(None, logits)
    logits = TopKLogitsWarper(sampling.top_k or 10**6)(None, logits)
    return TopPLogitsWarper(sampling.top_p)(None, logits).log_softmax(1)[range(len(ids)), ids].tolist()


def branching_prompts(rng, count, longest=60):
    prompts = [(20,)]
    while len(prompts) < count:
        stem = rng.choice(prompts)
        prompts.append(stem[: rng.randint(1, len(stem))] + tuple(rng.choices(range(20, 24), k=rng.randrange(longest))))
    return prompts


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.7, 20, 0.8), Sampling(1.3, 0, 0.85), Sampling(0)])
@pytest.mark.parametrize("cache_tokens", [100, 300, 10_000])
def test_logprobs_over_several_turns(saved, monkeypatch, sampling, cache_tokens, device):
    monkeypatch.setitem(cache.PREFILL, device, 50)
    folder, hf = saved
    rng, sampler = random.Random(cache_tokens), Sampler(load_ours(folder, device=device), sampling, cache_tokens)
    prompts = branching_prompts(rng, 14)
    for _ in range(3):
        requests = [Request(prompt, rng.getrandbits(60), rng.randint(1, 40), STOP) for prompt in prompts]
        replies = sampler(requests)
        for request, (ids, logprobs) in zip(requests, replies, strict=True):
            assert not STOP & set(ids[:-1])
            assert len(ids) == request.limit or (len(ids) < request.limit and ids[-1] in STOP)
            assert logprobs == pytest.approx(expected_logprobs(hf, request.prompt, ids, sampling), abs=1e-4)
        prompts = [
            prompt + reply.ids + (30,) * rng.randrange(3) for prompt, reply in zip(prompts, replies, strict=True)
        ]
    assert len(sampler.cache.layers[0]) <= max(cache_tokens, max(map(len, prompts)) + 40 + generate.BURST[device])


def test_greedy_text_is_transformers(saved):
    folder, hf = saved
    prompt = (5, 6, 7, 8)
    expected = hf.generate(torch.tensor([prompt]), max_new_tokens=40, do_sample=False)[0, 4:].tolist()
    assert (
        list(Sampler(load_ours(folder), Sampling(0), 1000)([Request(prompt, 0, 40, frozenset([0]))])[0].ids) == expected
    )


@pytest.mark.parametrize("choices", [(), ((3,), (4, 5), (4, 6), (7, 8, 9))])
def test_replies_are_drawn_as_often_as_their_logprobs_say(saved, choices):
    sampler, n = Sampler(load_ours(saved[0]), Sampling(0.7, 5), 10_000), 3000
    replies = sampler([Request((9, 8, 7), seed, 1, choices=choices) for seed in range(n)])
    chances = {reply.ids: math.exp(sum(reply.logprobs)) for reply in replies}
    assert len(chances) == (len(choices) or 5)
    assert sum(chances.values()) == pytest.approx(1, abs=1e-5)
    for ids, p in chances.items():
        assert sum(reply.ids == ids for reply in replies) / n == pytest.approx(p, abs=4 * math.sqrt(p * (1 - p) / n))


def test_a_short_and_a_very_long_prompt_each_get_what_they_get_alone(saved):
    net, long = load_ours(saved[0]), tuple(random.Random(0).choices(range(200), k=1900))
    requests = [Request((4,), 1, 20), Request(long, 2, 20), Request(long[:900], 3, choices=((1,), (2,)))]
    for request, reply in zip(requests, Sampler(net, Sampling(), 10_000)(requests), strict=True):
        [alone] = Sampler(net, Sampling(), 10_000)([request])
        assert reply.ids == alone.ids
        assert reply.logprobs == pytest.approx(alone.logprobs, abs=1e-4)


def test_shared_tokens_are_computed_once(saved):
    sampler, prompt = Sampler(load_ours(saved[0]), Sampling(), 10_000), tuple(range(100))
    replies = sampler([Request(prompt, seed, 10) for seed in range(8)])
    assert sampler.cache.computed == 99 + 8 * 10
    sampler([Request(prompt + replies[0].ids + (1, 2), 0, choices=((1,), (2,)))])
    assert sampler.cache.computed == 99 + 8 * 10 + 3


def test_nothing_cached_under_old_weights_is_mixed_with_new(saved):
    folder, hf = saved
    net, request = load_ours(folder), Request((9, 8, 7, 6), 0, 5)
    old = Sampler(net, Sampling(), 1000)
    old([request])
    for p in net.parameters():
        p.data.mul_(1.2)
    moved = type(hf).from_pretrained(folder).requires_grad_(False)
    for p in moved.parameters():
        p.data.mul_(1.2)
    for sampler, oracle in [(old, hf), (Sampler(net, Sampling(), 1000), moved)]:
        [(ids, logprobs)] = sampler([request._replace(seed=1)])
        assert logprobs == pytest.approx(expected_logprobs(oracle, request.prompt, ids, Sampling()), abs=1e-4)


def test_no_id_beyond_the_tokenizer_is_sampled(tmp_path):
    random_hf(tmp_path, vocab_size=4000)
    net, text, _ = agents.load(str(tmp_path), POKER, settings(model=str(tmp_path)))
    replies = Sampler(net, Sampling(2.0), 10_000)([Request((1,), s, 50) for s in range(20)])
    assert text.vocab - 20 < max(max(reply.ids) for reply in replies) < text.vocab < 1000


def test_input_over_the_context_is_refused(saved):
    with pytest.raises(UserError, match="context of 2048"):
        Sampler(load_ours(saved[0]), Sampling(), 10_000)([Request((1,) * 2040, 0, 9)])


def test_a_decode_step_could_be_captured_in_a_cuda_graph(saved, monkeypatch):
    """Each step of a burst must run the same operations on the same shapes, and never read a value."""
    from torch.utils._python_dispatch import TorchDispatchMode

    traces = []

    class Trace(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            traces[-1].append(
                (str(op), [tuple(x.shape) if torch.is_tensor(x) else x for x in args if not isinstance(x, list)])
            )
            return op(*args, **kwargs or {})

    def recorded(step, times, device):
        def traced():
            traces.append([])
            with Trace():
                step()

        traced()
        return traced

    monkeypatch.setattr(generate, "recorded", recorded)
    Sampler(load_ours(saved[0]), Sampling(0.7, 20, 0.8), 1000)([Request((1, 2, 3) * n, n, 6) for n in (1, 2, 30)])
    assert len(traces) == 6 and all(trace == traces[0] for trace in traces)
    syncs = ("aten.item", "_local_scalar_dense", "nonzero", "lift_fresh", "is_nonzero", "masked_select")
    assert not [op for op, _ in traces[0] if any(name in op for name in syncs)]
