"""Our transformer and its files, against transformers and peft."""

import json

import pytest
import torch
import transformers
from conftest import CPU, DEVICES, ROOT, SMOL, hf_logits, load_ours, our_logits, random_hf, resolve

from nanomage import model, train
from nanomage.engine import files, hardware, lora
from nanomage.errors import UserError
from nanomage.runner import budget

LLAMA3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
LLAMA3 |= dict(original_max_position_embeddings=64)
CONFIGS = {
    "llama": ("llama", {}),
    "tied": ("llama", dict(tie_word_embeddings=True)),
    "biases": ("llama", dict(attention_bias=True, mlp_bias=True, num_key_value_heads=4)),
    "llama3": ("llama", dict(rope_parameters=LLAMA3 | dict(rope_theta=500.0), head_dim=16)),
    "qwen2": ("qwen2", dict(tie_word_embeddings=True, num_key_value_heads=1)),
    "qwen3": ("qwen3", dict(head_dim=24, rms_norm_eps=1e-3)),
    "wide enough to be packed": ("qwen2", dict(hidden_size=256, intermediate_size=256, num_hidden_layers=1)),
}
IDS = torch.randint(1, 256, (150,), generator=torch.Generator().manual_seed(0)).tolist()


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in drop} | changes))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
@pytest.mark.parametrize("name", CONFIGS)
def test_logits_match_and_a_saved_model_opens(tmp_path, name, shard_size, device):
    family, overrides = CONFIGS[name]
    expected = hf_logits(random_hf(tmp_path / "in", family, shard_size, **overrides), IDS)
    assert (tmp_path / "in/model.safetensors.index.json").exists() == (shard_size == "20KB")
    ours = load_ours(tmp_path / "in", device=device)
    for net in (ours, ours.snapshot()):
        torch.testing.assert_close(our_logits(net, IDS), expected, atol=1e-3, rtol=1e-4)

    files.copy_all_but_weights(tmp_path / "in", tmp_path / "out")
    files.save_weights(dict(files.tensors(ours)), 0, tmp_path / "out/model.safetensors")
    again, info = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(info.values())
    assert torch.equal(hf_logits(again, IDS), expected)


def test_real_model_logits(name=SMOL):
    ids = transformers.AutoTokenizer.from_pretrained(name).encode("He bets with the Jack, so call with a Queen. " * 8)
    with torch.no_grad():
        expected = hf_logits(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), ids)
    torch.testing.assert_close(our_logits(load_ours(name), ids), expected, atol=2e-3, rtol=0)
    halved = our_logits(load_ours(name, torch.bfloat16).snapshot(), ids)
    assert (halved.softmax(1) - expected.softmax(1)).abs().sum(1).mean() < 0.08


def test_older_rope_fields(tmp_path):
    expected = hf_logits(random_hf(tmp_path, **CONFIGS["llama3"][1]), IDS)
    edit_config(tmp_path, drop=["rope_parameters"], rope_theta=500.0, rope_scaling=LLAMA3)
    torch.testing.assert_close(our_logits(load_ours(tmp_path), IDS), expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    "family, changes, named",
    [
        ("llama", dict(model_type="gpt2"), "gpt2"),
        ("llama", dict(hidden_act="gelu"), "gelu"),
        ("llama", dict(rope_parameters=dict(rope_type="yarn", factor=2.0, rope_theta=1e4)), "yarn"),
        ("llama", dict(rope_parameters=dict(rope_type="spiral", rope_theta=1e4)), "spiral"),
        ("llama", dict(quantization_config=dict(quant_method="awq")), "quantised"),
        ("qwen2", dict(use_sliding_window=True, sliding_window=8, layer_types=["sliding_attention"] * 2), "sliding"),
    ],
)
def test_what_is_not_implemented_is_refused_before_the_weights(tmp_path, refused, family, changes, named):
    random_hf(tmp_path / "m", family)
    edit_config(tmp_path / "m", **changes)
    (tmp_path / "m/model.safetensors").unlink()
    assert named in refused(train, "--model", tmp_path / "m")
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    "file, content, named",
    [
        ("model.safetensors", None, "weights"),
        ("model.safetensors", "half a file", "weights"),
        ("config.json", "{", "config.json"),
        ("config.json", None, "config.json"),
        ("tokenizer.json", "{", "tokenizer"),
    ],
)
def test_a_damaged_folder_is_refused(tmp_path, refused, file, content, named):
    random_hf(tmp_path / "m")
    (tmp_path / "m" / file).write_text(content) if content else (tmp_path / "m" / file).unlink()
    assert named in refused(train, "--model", tmp_path / "m")


def test_weights_that_do_not_fit_the_config_are_refused(tmp_path):
    random_hf(tmp_path)
    edit_config(tmp_path, intermediate_size=64)
    with pytest.raises(UserError, match="gate_proj"):
        load_ours(tmp_path)


def test_a_model_too_large_for_the_machine_names_the_flag(tmp_path, refused):
    random_hf(tmp_path / "m")
    edit_config(tmp_path / "m", hidden_size=2**18, intermediate_size=2**20)
    assert "--lora" in refused(train, "--model", tmp_path / "m")


@pytest.mark.parametrize("name", ["tied", "qwen2", "qwen3"])
def test_lora_is_saved_merged_and_for_peft(tmp_path, call, name):
    import peft

    base = random_hf(tmp_path / "base", CONFIGS[name][0], **CONFIGS[name][1])
    before = hf_logits(base, IDS)
    call(
        train,
        "--model",
        "base",
        "--lora",
        4,
        "--kl",
        0.1,
        "--lr",
        0.01,
        "--steps",
        2,
        "--groups",
        4,
        "--out",
        "run",
        "--dtype",
        "fp32",
    )
    merged = hf_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/model"), IDS)
    adapted = hf_logits(peft.PeftModel.from_pretrained(base, tmp_path / "run/adapter"), IDS)
    torch.testing.assert_close(adapted, merged, atol=1e-3, rtol=1e-4)
    assert (merged - before).abs().max() > 0.05


def test_lora_with_its_adapters_off_is_the_starting_model():
    net = model.tiny(300, 0, 0, CPU, torch.float32)
    before = our_logits(net, IDS)
    lora.attach(net, 4, 0)
    for adapter in lora.adapters(net).values():
        adapter.up.data.fill_(0.1)
    with lora.base(net) as start:
        assert torch.equal(our_logits(start, IDS), before)
    assert not torch.allclose(our_logits(net, IDS), before, atol=1e-2)
    torch.testing.assert_close(our_logits(net.snapshot(), IDS), our_logits(net, IDS), atol=1e-4, rtol=0)


def test_a_bf16_checkpoint_moves_at_a_small_learning_rate(tmp_path, call):
    before = random_hf(tmp_path / "base", stored=torch.bfloat16).model.layers[0].mlp.up_proj.weight
    flags = ["--optimizer", "adamw", "--lr", 1e-6, "--steps", 1, "--groups", 4, "--dtype", "bf16"]
    call(train, "--model", "base", *flags, "--out", "run")
    after = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/model").model.layers[0].mlp.up_proj.weight
    assert (after != before).float().mean() > 0.9
    assert (after - before).abs().max() < 2e-6


def test_in_bf16_the_sampler_and_a_saved_run_play_the_adapter_that_is_trained(tmp_path):
    random_hf(tmp_path / "base")
    net = load_ours(tmp_path / "base", torch.bfloat16)
    before = our_logits(net, IDS)
    lora.attach(net, 4, 0)
    for adapter in lora.adapters(net).values():
        adapter.up.data.normal_(0, 3e-4)
    trained = our_logits(net, IDS)
    files.copy_all_but_weights(tmp_path / "base", tmp_path / "model")
    files.save_weights(dict(files.tensors(net)), 0, tmp_path / "model/model.safetensors")
    lora.save(dict(lora.tensors(net)), 4, "base", 0, tmp_path / "adapter")
    lora.unmerge(saved := load_ours(tmp_path / "model", torch.bfloat16), tmp_path / "adapter")
    assert not torch.equal(trained, before)
    assert torch.equal(our_logits(net.snapshot(), IDS), trained) and torch.equal(
        our_logits(saved.snapshot(), IDS), trained
    )


def test_a_runs_model_is_the_starting_folder_with_new_weights(call, tmp_path):
    random_hf(base := tmp_path / "base", shard_size="20KB", stored=torch.bfloat16)
    edit_config(base, drop=["rope_parameters"], rope_theta=1e6)
    (base / "generation_config.json").write_text('{"eos_token_id": [0], "do_sample": true, "temperature": 0.6}')
    call(train, "--model", "base", "--steps", 1, "--groups", 2, "--episodes", 1, "--out", "run")
    ours, theirs = ({file.name: file.read_bytes() for file in x.iterdir()} for x in (tmp_path / "run/model", base))
    assert json.loads(ours.pop("config.json")) == json.loads(theirs.pop("config.json")) | {"dtype": "float32"}
    assert ours.pop("model.safetensors") and ours == {
        name: x for name, x in theirs.items() if "safetensors" not in name
    }
    assert len({file.stat().st_mode for file in (tmp_path / "run/model").iterdir()}) == 1


def test_a_tied_config_with_a_head_of_its_own(tmp_path):
    expected = hf_logits(random_hf(tmp_path, tie_word_embeddings=False), IDS)
    edit_config(tmp_path, tie_word_embeddings=True)
    torch.testing.assert_close(our_logits(load_ours(tmp_path), IDS), expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    "group, file", [("0::/", "memory.max"), ("4:memory:/", "memory/memory.limit_in_bytes"), ("0::/a/b", "a/memory.max")]
)
def test_a_jobs_memory_limit_is_found(tmp_path, monkeypatch, group, file):
    for path, text in [("proc/self/cgroup", f"1:cpu:/x\n{group}\n"), (f"sys/fs/cgroup/{file}", "2000000\n")]:
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    monkeypatch.setattr(hardware, "Path", lambda path: tmp_path / path.lstrip("/"))
    assert hardware.memory(CPU) == 2_000_000


def test_the_memory_table_in_the_docs_is_the_checks_sum():
    sizes = dict(hidden_size=2560, intermediate_size=9728, num_hidden_layers=36, num_key_value_heads=8, head_dim=128)
    qwen = transformers.Qwen3Config(**sizes, num_attention_heads=32, vocab_size=151936, tie_word_embeddings=True)
    net, page = model.Transformer(qwen, qwen.vocab_size, CPU, torch.bfloat16), (ROOT / "docs/scale.md").read_text()
    ways = [({}, 1), ({"lora": 16}, 1), ({"shard": True}, 8)]
    columns = [budget.phases(net, resolve({"preset": "paper"} | given), processes) for given, processes in ways]
    rows = []
    for half, parts in columns[0].items():
        rows += [f"| {name} | " + " | ".join(f"{x[half][name][0] / 1e9:.1f}" for x in columns) for name in parts]
        totals = [sum(size for size, _ in x[half].values()) / 1e9 for x in columns]
        rows.append(f"| **{half}** | " + " | ".join(f"**{total:.0f}**" for total in totals))
    assert [row for row in rows if row not in page] == []
