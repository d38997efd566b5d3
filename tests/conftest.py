import json
import os
import random
import runpy
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

ROOT = Path(__file__).parent.parent
runpy.run_path(str(ROOT / "__main__.py"))  # which makes this checkout the package

from nanomage import __main__ as entry
from nanomage import envs, loss, population, rollout
from nanomage.config import Settings
from nanomage.engine import files
from nanomage.engine.backward import Trainer
from nanomage.engine.generate import Sampling
from nanomage.engine.prefix import Tree, run_tree
from nanomage.runner import agent as agents
from nanomage.runner import cli, loading
from nanomage.runner import flags as flags_module

CPU = torch.device("cpu")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = Path(os.environ.get("NANOMAGE_TEST_DATA", ROOT.parent / "shared/data"))  # real sets, which are not ours to ship
POKER = loading.by_name("poker")
QUICK = ["--model", "tiny", "--groups", "6", "--group-size", "4", "--device", "cpu"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


def resolve(given):
    return flags_module.for_new_run(cli.typed(Settings, given, "a test")).settings


def settings(**given):
    return resolve({"model": "tiny", "device": "cpu", "dtype": "fp32"} | given)


def tiny_learner(**given):
    args = settings(**given)
    return agents.make_learner(agents.load(args.run.model, loading.load(args), args, training=True), args)


def tiny_agent(**given):
    """Its model and prompter, the KL's reference, and the settings."""
    learner = tiny_learner(**given)
    prompter = learner.prompter(loading.load(learner.settings))
    return SimpleNamespace(model=learner.agent.model, prompter=prompter), learner.reference, learner.settings


def poker_step(prompter, args, policy, game=POKER):
    """The groups of a step."""
    tasks = population.draw_groups(game, args.tasks, args.play, random.Random(0))
    return rollout.play_groups(game, tasks, prompter, policy, random.Random(0))[0]


def trainer(net, reference, args):
    return Trainer(
        net, Sampling(**vars(args.sampling)), args.hardware.token_budget, reference, bool(args.terms.unaided)
    )


def accumulate(net, reference, turns, args, explore, clip):
    """Leave the loss's gradient in the model, and return the sums."""
    update, terms = replace(args.update, clip=clip), replace(args.terms, explore=explore)
    return trainer(net, reference, args).backward(
        turns, partial(loss.token_losses, turns=turns, settings=update, terms=terms)
    )


def stepped(net, reference, optimizer, turns, args, step):
    return loss.update(turns, trainer(net, reference, args), optimizer, args, step)


def real_data(name):
    if not (DATA / name).exists():
        pytest.skip(f"no {name} in NANOMAGE_TEST_DATA")
    return (DATA / name).resolve()


def small_shop(parent):
    """Sixty shirts in WebShop's format."""
    options = {"Color": ["Navy Blue", "Red"], "Size": ["Small", "Large"]}
    items = [
        {
            "asin": f"B{i:09}",
            "name": f"Plain Cotton Work Shirt Tall model{i}",
            "pricing": ["$12.50", "", "$1,299.00", "$5.00 - $9.00"][i % 4],
            "small_description": ["Soft"],
            "full_description": "",
            "customization_options": {name: [{"value": x} for x in values] for name, values in options.items()},
            "category": "fashion",
            "query": "shirts",
            "product_category": "Clothing \u203a Men",
        }
        for i in range(60)
    ]
    wanted = ["machine wash", "long sleeve"]
    note = {"attributes": wanted, "instruction_attributes": wanted, "instruction": "Find me a machine wash shirt"}
    (folder := parent / "shop").mkdir()
    (folder / "items_shuffle_1000.json").write_text(json.dumps(items))
    (folder / "items_ins_v2_1000.json").write_text(json.dumps({item["asin"]: note for item in items}))
    return folder


def play_out(episode, actions):
    """Everything that an episode shows while it is sent these actions, up to its end."""
    seen = [next(episode)]
    for action in actions:
        if isinstance(seen[-1], envs.Ask):
            seen.append(envs.advance(episode, action))
    return seen


def random_hf(folder, family="llama", shard_size="1GB", stored=torch.float32, **overrides):
    """Save a small random model with the tiny tokenizer, and return it as transformers loads it."""
    text = tiny_agent()[0].prompter.chat
    sizes = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4)
    sizes |= dict(num_key_value_heads=2, vocab_size=text.vocab, max_position_embeddings=2048)
    sizes |= dict(bos_token_id=None, eos_token_id=0, pad_token_id=0)
    torch.manual_seed(0)
    hf = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes | overrides))
    for name, p in hf.named_parameters():  # fresh biases and norms are 0 and 1, which would hide mistakes
        p.data.normal_(1.0 if "norm" in name else 0.0, 0.2)
    hf.to(stored).save_pretrained(folder, max_shard_size=shard_size)
    text.tokenizer.save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def load_ours(source, dtype=torch.float32, device=CPU, vocab=None):
    config = files.read_config(str(source))[1]
    device = torch.device(device)
    return files.load(str(source), config, vocab or config.vocab_size, device, dtype).float().to(device)


@torch.no_grad()
def our_logits(net, ids):
    tree = Tree()
    return net.logits(run_tree(net, tree, [tree.add(tuple(ids))])).cpu()


def hf_logits(hf, ids):
    return hf(torch.tensor([list(ids)])).logits[0]


def command(script, *flags, launcher=(), **env):
    words = [sys.executable, *launcher, str(ROOT / script), *map(str, flags)]
    return subprocess.run(words, capture_output=True, text=True, env=os.environ | env, timeout=600)


@pytest.fixture
def call(monkeypatch, tmp_path, capsys):
    """Run a script's main in this process, in a scratch folder, and return what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "nanomage.report.available", lambda: False
    )  # a page after every run would double the suite's time

    def run(script, *flags):
        name = script.__name__.rpartition(".")[2]
        monkeypatch.setattr(sys, "argv", [str(ROOT / f"{name}.py")])
        capsys.readouterr()
        loading.forget()
        try:
            entry.run(name, list(map(str, flags)))
        except SystemExit as stop:
            if stop.code:
                raise
        return capsys.readouterr().out

    return run


@pytest.fixture
def refused(call):
    """Run a script that must refuse, and return its one line."""

    def run(script, *flags):
        with pytest.raises(SystemExit) as stop:
            call(script, *flags)
        assert stop.value.code.startswith("error: ") and "\n" not in stop.value.code
        return stop.value.code

    return run
