import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import agent as agents
import cli
import envs
import flags as flags_module
import model as models
from config import Args
from prefix import Tree, run_tree
from runner import loading

ROOT = Path(__file__).parent.parent
CPU = torch.device("cpu")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = Path(os.environ.get("NANOMAGE_TEST_DATA", ROOT.parent / "shared/data"))  # real sets, which are not ours to ship
POKER = loading.load("poker")
QUICK = ["--model", "tiny", "--groups", "6", "--group-size", "4", "--device", "cpu"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


def resolve(given):
    return flags_module.for_new_run(cli.typed(Args, given, "a test")).args


def settings(**given):
    return resolve({"model": "tiny", "device": "cpu", "dtype": "fp32"} | given)


def tiny_agent(**given):
    args = settings(**given)
    agent = agents.load(args.model, loading.load(args.env, args.levels, args.data, args.variants), args, training=True)
    return agent, agents.make_trainable(agent.model, args), args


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
    config = models.read_config(str(source))[1]
    device = torch.device(device)
    return models.load(str(source), config, vocab or config.vocab_size, device, dtype).float().to(device)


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
    monkeypatch.setattr("report.available", lambda: False)  # a page after every run would double the suite's time

    def run(script, *flags):
        monkeypatch.setattr(sys, "argv", [f"{script.__name__}.py", *map(str, flags)])
        capsys.readouterr()
        for cached in (loading.definitions, loading.load, flags_module.checked_game):
            cached.cache_clear()
        script.main()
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
