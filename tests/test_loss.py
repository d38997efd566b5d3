"""The tree's loss and gradient, against transformers scoring one row at a time."""

import math
import random

import pytest
import torch
from conftest import DEVICES, accumulate, hf_logits, load_ours, random_hf, settings, stepped, tiny_agent
from test_generate import branching_prompts
from torch.utils._python_dispatch import TorchDispatchMode

from nanomage import errors, loss
from nanomage.engine import backward, files, muon, prefix
from nanomage.engine.generate import Reply, Request, Sampler, Sampling
from nanomage.rollout import Turn
from nanomage.runner import agent as agents

CHOICES = ((3,), (4, 5), (4, 6), (7, 8, 9))


def random_turns(seed, count=25):
    """Free replies may end in 0, which is both the end token and the padding."""
    rng, turns = random.Random(seed), []
    for prompt in branching_prompts(rng, count, longest=90):
        choices = rng.choice([(), CHOICES, CHOICES[:2]])
        ids = rng.choice(choices) if choices else tuple(rng.choices(range(20, 24), k=rng.randint(1, 9)))
        ids += (0,) * (not choices and len(ids) % 2)
        sampled = tuple(rng.uniform(-2, 0) if choices else rng.uniform(-8, -4) for _ in ids)
        kind, advantage = rng.choice(["action", "reflection"]), rng.choice([0, rng.gauss(0, 1), rng.gauss(0, 1)])
        turns.append(Turn(kind, 0, prompt, Reply(ids, sampled), choices, advantage=advantage))
    return turns + turns[:3]


def plain_loss(hf, start, turns, args, explore, clip):
    """The objective as docs/method.md states it, one token at a time."""
    terms, count = [], 0
    for turn in turns:
        (ids, sampled), a = turn.reply, turn.advantage
        now, then = (
            hf_logits(m, turn.prompt + ids)[len(turn.prompt) - 1 :] / args.sampling.temperature for m in (hf, start)
        )
        for i, token in enumerate(ids):
            legal = sorted({c[i] for c in turn.choices if c[:i] == ids[:i]}) or list(range(now.shape[1]))
            weight = args.update.reflection_weight if turn.kind == "reflection" else 1
            terms.append(-args.terms.unaided * weight * now[i].log_softmax(0)[legal].logsumexp(0))
            count += len(legal) > 1
            if len(legal) == 1 and not args.terms.unaided:
                continue
            logp, k = now[i, legal].log_softmax(0), legal.index(token)
            ratio = (logp[k] - sampled[i]).exp()
            term = torch.max(-a * ratio, -a * ratio.clamp(1 - clip, 1 + clip))
            term = term.clamp(max=-a * args.update.dual_clip) if a < 0 else term
            back = then[i, legal].log_softmax(0)[k].detach() - logp[k]
            term = (
                term
                + args.terms.kl * ((back.exp() if back < 3 else math.exp(3) * (back - 2)) - back - 1)
                + args.terms.entropy * (logp.exp() * logp).sum()
            )
            in_form = bool(turn.choices) and turn.kind == "reflection"
            if turn.choices or args.play.style == "think":
                spread = (logp if turn.choices else logp.sort().values[-2:]).mean()
                term = term - explore * (loss.QUOTE_EXPLORE if in_form else 1) * spread
            terms.append(term * weight)
    return sum(terms) / count, count


def gradient(net):
    return {
        part: p.grad[rows].cpu()
        for name, p in net.named_parameters()
        for part, rows in files.stored_as(name, net.config).items()
    }


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "seed, family, tied, extra",
    [
        (0, "llama", False, dict(token_budget=10_000)),
        (1, "llama", True, dict(token_budget=1, temperature=0.7, style="think")),
        (2, "qwen2", True, dict(token_budget=300, kl=0.3, entropy=0.05)),
        (3, "qwen3", False, dict(token_budget=150, kl=0.1, recompute=True)),
        (4, "llama", False, dict(unaided=0.5, reflection_weight=0.7)),
    ],
)
def test_tree_gradient_is_the_row_by_row_gradient(tmp_path, monkeypatch, seed, family, tied, extra, device):
    monkeypatch.setitem(backward.LOGITS_AT_ONCE, device, 2000)
    hf, args = random_hf(tmp_path, family, tie_word_embeddings=tied), settings(**extra)
    start, net, turns = type(hf).from_pretrained(tmp_path), load_ours(tmp_path, device=device), random_turns(seed)
    reference = agents.make_learner(agents.Agent(net, None), args).reference
    turns = [turn._replace(thought=args.play.style == "think") for turn in turns]
    for p in [*hf.parameters(), *net.parameters()]:
        p.data.mul_(1.05)
    expected, count = plain_loss(hf, start, turns, args, 0.1, 0.2)
    expected.backward()
    sums = accumulate(net, reference, turns, args, 0.1, 0.2)
    assert sums["loss"] / count == pytest.approx(expected.item(), abs=1e-5)
    torch.testing.assert_close(gradient(net), {name: p.grad for name, p in hf.named_parameters()}, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_the_bf16_gradient_is_close_to_the_fp32_one(tmp_path, device):
    random_hf(tmp_path)
    flat = []
    for dtype in (torch.float32, torch.bfloat16):
        net = load_ours(tmp_path, dtype, device)
        accumulate(net, None, random_turns(0), settings(dual_clip=1e9), 0.1, math.inf)
        flat.append(torch.cat([g.flatten() for g in gradient(net).values()]))
    assert flat[1].dtype == torch.float32
    assert 0 < (flat[0] - flat[1]).norm() < 0.05 * flat[0].norm()


@pytest.mark.parametrize("lora", [0, 4])
def test_the_gradient_does_not_depend_on_the_token_budget(lora):
    results = []
    for budget in (1, 200, 10_000):
        agent, reference, args = tiny_agent(token_budget=budget, lora=lora, kl=0.1)
        sums = accumulate(agent.model, reference, random_turns(5), args, 0.1, 0.2)
        results.append(([p.grad for p in agent.model.parameters() if p.requires_grad], sums["computed"]))
    assert results[0][1] > results[1][1] > results[2][1]
    for gradients, _ in results[1:]:
        torch.testing.assert_close(gradients, results[0][0], atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("choices", [(), CHOICES])
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.7, 20, 0.8), Sampling(0.7, 2, 1.0)])
def test_the_trainer_scores_the_distribution_that_was_sampled(tmp_path, sampling, choices):
    random_hf(tmp_path)
    net, prompts = load_ours(tmp_path), branching_prompts(random.Random(0), 20)
    replies = Sampler(net, sampling, 10_000)([Request(p, i, 20, choices=choices) for i, p in enumerate(prompts)])
    turns = [Turn("action", 0, p, reply, choices, advantage=1.0) for p, reply in zip(prompts, replies, strict=True)]
    sums = accumulate(net, None, turns, settings(**sampling._asdict()), 0.0, 1e-4)
    assert sums["trained"] >= 20 and sums["clipped"] == 0  # no ratio is 1e-4 away from 1


def test_in_bf16_the_gap_is_logged_and_the_first_update_is_not_clipped():
    agent, _, args = tiny_agent(dtype="bf16", clip=1e-9, minibatch=0)
    prompts = branching_prompts(random.Random(0), 20)
    full = Sampler(tiny_agent()[0].model, Sampling(), 10_000)  # in fp32, so that the gap is there on any hardware
    turns = [Turn("action", 0, p, full([Request(p, 0, 5)])[0], advantage=1.0) for p in prompts]
    row = stepped(agent.model, None, agents.make_optimizer(agent.model, args), turns, args, 0)
    assert 0 < row["logprob_gap"] < 0.05 and row["clipped"] == 0


def test_dividing_by_the_samplers_probability_leaves_no_bias():
    """A sampler that is off by a lot: the expected gradient is still that of the expected reward."""
    logits, drawn, reward = torch.zeros(2, requires_grad=True), torch.tensor([0.3, 0.7]), torch.tensor([1.0, -2.0])
    losses = loss.clipped_loss(logits.log_softmax(0) - drawn.log(), reward, math.inf, 3.0)
    [got], [wanted] = (
        torch.autograd.grad(drawn @ losses, logits),
        torch.autograd.grad(-logits.softmax(0) @ reward, logits),
    )
    torch.testing.assert_close(got, wanted)


def test_every_token_weighs_the_same_so_a_long_wrong_reply_is_not_spared():
    agent, _, args = tiny_agent()
    [short, long] = Sampler(agent.model, Sampling(), 10_000)([Request((1,), 0, 10), Request((2,), 0, 1000)])
    turns = [Turn("action", 0, (1,), short, advantage=-1.0), Turn("action", 0, (2,), long, advantage=-1.0)]
    for turn, tokens in zip(turns, (10, 1000), strict=True):
        assert accumulate(agent.model, None, [turn], args, 0.0, 0.2)["loss"] == pytest.approx(tokens, rel=1e-3)


def test_a_turn_with_no_advantage_is_in_the_loss_too():
    agent, _, args = tiny_agent()
    turns = [Turn("action", 0, (n,) * 50, Reply((1,), (-5.0,)), advantage=float(n == 1)) for n in range(4)]
    assert accumulate(agent.model, None, turns, args, 0.0, 0.2)["trained"] == 4


@pytest.mark.parametrize("drift", [-50.0, -12.0, -0.1, 0.1, 4.0, 50.0])
def test_the_kl_pulls_back_a_drift_of_any_size(drift):
    logp = torch.tensor(drift, requires_grad=True)  # less the reference's
    loss.k3(-logp).backward()
    assert 0.09 < logp.grad * math.copysign(1, drift) < 20


def test_the_kls_gradient_is_that_of_the_reference_against_the_policy():
    logits, start = torch.tensor([0.3, -0.5, 1.0], requires_grad=True), torch.tensor([0.5, 0.2, 0.3])
    [got] = torch.autograd.grad(logits.softmax(0).detach() @ loss.k3(start.log() - logits.log_softmax(0)), logits)
    torch.testing.assert_close(got, logits.softmax(0).detach() - start)


def test_any_optimiser_gets_the_clipped_gradient():
    agent, _, args = tiny_agent(grad_norm=0.01, minibatch=0, lr=1.0)
    before = torch.nn.utils.parameters_to_vector(agent.model.parameters()).clone()
    row = stepped(agent.model, None, torch.optim.SGD(agent.model.parameters()), random_turns(0), args, 0)
    moved = torch.nn.utils.parameters_to_vector(agent.model.parameters()) - before
    assert row["grad_norm"] > 0.1 and moved.norm().item() == pytest.approx(0.01, rel=1e-2)


@pytest.mark.parametrize("advantage", [-1.0, 1.0])
@pytest.mark.parametrize("log_ratio", [-100.0, 100.0])
def test_a_huge_log_ratio_stays_finite(log_ratio, advantage):
    x = torch.tensor([log_ratio], requires_grad=True)
    value = loss.clipped_loss(x, torch.tensor([advantage]), math.inf, 3.0) + loss.k3(x)
    value.backward()
    assert value.isfinite() and x.grad.isfinite()


def test_a_step_that_is_not_finite_is_not_applied():
    agent, _, args = tiny_agent(minibatch=0)
    before, optimizer = [p.clone() for p in agent.model.parameters()], agents.make_optimizer(agent.model, args)
    turns = [turn._replace(advantage=math.nan) for turn in random_turns(0)]
    assert stepped(agent.model, None, optimizer, turns, args, 0)["skipped_updates"] == 1
    assert all(map(torch.equal, before, agent.model.parameters())) and not optimizer.state


def test_the_step_is_adamw_on_the_clipped_gradient():
    (ours, _, args), (plain, _, _) = (
        tiny_agent(grad_norm=0.01, minibatch=0, warmup_steps=0, explore=0.0, optimizer="adamw") for _ in "ab"
    )
    optimizers = (
        agents.make_optimizer(ours.model, args),
        torch.optim.AdamW(plain.model.parameters(), args.update.lr, args.update.betas, weight_decay=0),
    )
    for step, scale in enumerate((1, 100)):
        turns = [turn._replace(advantage=scale * turn.advantage) for turn in random_turns(step)]
        stepped(ours.model, None, optimizers[0], turns, args, step)
        plain.model.zero_grad()
        accumulate(plain.model, None, turns, args, 0.0, math.inf)
        torch.nn.utils.clip_grad_norm_(plain.model.parameters(), 0.01)
        optimizers[1].step()
    torch.testing.assert_close(list(ours.model.parameters()), list(plain.model.parameters()), atol=2e-5, rtol=0)


def test_the_full_logit_matrix_is_never_held(tmp_path):
    random_hf(tmp_path, vocab_size=150_000, hidden_size=8, num_hidden_layers=1)
    net, sizes = load_ours(tmp_path), []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **kwargs or {})
            sizes.append(out.numel() if torch.is_tensor(out) else 0)
            return out

    turns = [Turn("action", 0, (n,), Reply((5,) * 100, (-12.0,) * 100), advantage=1.0) for n in range(80)]
    with Sizes():
        assert accumulate(net, None, turns, settings(), 0.0, 0.2)["trained"] == 8000
    assert max(sizes) <= 8000 * 150_000 / 100


def test_running_out_of_memory_names_the_flag():
    with pytest.raises(errors.UserError, match="--token-budget"), errors.if_out_of_memory("lower --token-budget"):
        torch.empty(2**60, dtype=torch.uint8)


def test_muon_steps_as_pytorchs_does():
    torch.manual_seed(0)
    ours = [torch.nn.Parameter(torch.randn(shape)) for shape in [(24, 8), (8, 16), (8,)]]
    start, theirs = ([torch.nn.Parameter(p.detach().clone()) for p in ours] for _ in range(2))
    optimizers = [
        muon.Muon(ours[:2], ours, 0.01, (0.8, 0.99), weight_decay=0.0),
        torch.optim.Muon(theirs[:2], 0.01 * muon.STEP / 0.2, 0.0, 0.8, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[2:], 0.01, (0.8, 0.99), weight_decay=0.0),
    ]
    for _ in range(3):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for a, b, before in zip(ours, theirs, start, strict=True):
        assert (a - b).norm() < 0.05 * (b - before).norm()  # theirs is in bf16


def test_the_unaided_term_comes_late_and_grows_once_the_rest_has_settled():
    args = settings(steps=12, decay_steps=10, unaided=0.01)
    weights = [loss.schedule(step, args.update, args.terms)[1].unaided for step in range(12)]
    assert weights == [0] * 5 + [0.01] * 5 + [0.2] * 2


def test_the_turns_of_an_episode_over_the_budget_share_a_pass():
    log = tuple(range(400))
    turns = sorted([*(log[:end] for end in range(50, 401, 50)), (*log[:350], -1, -1)])
    assert prefix.subtrees(turns, 100) == [slice(0, len(turns))]
    assert len(prefix.subtrees([(*log, *[branch] * 50) for branch in range(3)], 100)) == 3
