"""Reading and writing models in Hugging Face's format."""

import json
import shutil
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from pathlib import Path

import torch
from huggingface_hub import snapshot_download, try_to_load_from_cache
from huggingface_hub.utils import disable_progress_bars
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoConfig

from ..errors import UserError, require
from ..model import LORA_SCALE, Config, Linear, Transformer, head_size, whole

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py", "README.md", "LICENSE*"]


def stored_as(name: str, c: Config) -> dict[str, slice]:
    """The tensors that hold one of our parameters in a checkpoint, each with the rows it fills."""
    *path, module, kind = name.split(".")
    q, kv, mlp = c.num_attention_heads * head_size(c), c.num_key_value_heads * head_size(c), c.intermediate_size
    parts = {
        "qkv_proj": {"q_proj": slice(0, q), "k_proj": slice(q, q + kv), "v_proj": slice(q + kv, None)},
        "gate_up_proj": {"gate_proj": slice(0, mlp), "up_proj": slice(mlp, None)},
    }.get(module, {module: slice(None)})
    if module in ("qkv_proj", "q_norm", "k_norm", "o_proj"):
        path.append("self_attn")
    elif module in ("gate_up_proj", "down_proj"):
        path.append("mlp")
    root = [] if module == "lm_head" else ["model"]
    return {".".join([*root, *path, part, kind]): rows for part, rows in parts.items()}


def fetch(source: str, patterns: list[str], needed: list[str], quiet: bool = False) -> Path:
    """The folder of a model, after downloading the files that match if `source` is a hub id.

    Offline, a cache with one of the `needed` files will do, though it may lack others that nobody reads.
    """
    if Path(source).is_dir():
        return Path(source)
    try:
        with disable_progress_bars() if quiet else nullcontext():
            return Path(snapshot_download(source, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:  # the hub's client raises many unrelated types
        for name in needed:
            with suppress(ValueError):
                if isinstance(cached := try_to_load_from_cache(source, name), str):
                    return Path(cached).parent
        raise UserError(
            f"--model {source} is not a folder, and fetching it from Hugging Face failed ({type(error).__name__}): "
            "check the name, your access and the network, or use --model tiny"
        ) from error


def read_config(source: str) -> tuple[Path, Config]:
    """A model's folder, without its weights yet, and its config. Refuses what is not implemented."""
    folder = fetch(source, SMALL_FILES, ["config.json"], quiet=True)
    require((folder / "config.json").is_file(), f"--model {source} has no config.json: give a Hugging Face model")
    require(not (folder / "metrics.jsonl").exists(), f"--model {source} is a run: give {folder / 'model'}")
    try:
        family = json.loads((folder / "config.json").read_bytes()).get("model_type")
        require(family in ("llama", "qwen2", "qwen3"), f"it is of type {family}; use a llama, qwen2 or qwen3 model")
        c = AutoConfig.from_pretrained(folder)
        for present, feature in [
            (set(getattr(c, "layer_types", None) or []) - {"full_attention"}, "sliding-window attention"),
            (family == "llama" and getattr(c, "sliding_window", None), "sliding-window attention"),
            (c.rope_parameters["rope_type"] not in ("default", "llama3"), f"{c.rope_parameters['rope_type']} RoPE"),
            (c.rope_parameters.get("partial_rotary_factor", 1) != 1, "a partial_rotary_factor"),
            (c.hidden_act != "silu", f"the {c.hidden_act} activation"),
            (getattr(c, "quantization_config", None), "quantised weights"),
        ]:
            require(not present, f"it has {feature}, which is not implemented; use a model without")
    except Exception as error:  # transformers' validation does too
        raise UserError(f"cannot use the config.json of --model {source}: {error}") from error
    return folder, c


def load(source: str, config: Config, vocab: int, device: torch.device, dtype: torch.dtype) -> Transformer:
    """Read the weights, in one file or in shards. They stay on the CPU, in their stored dtype."""
    folder = fetch(source, ["model*.safetensors"], [WEIGHTS, INDEX])

    def read(name: str) -> Tensor:
        parts, expected = stored_as(name, config), model.get_parameter(name)
        tensors = [files[part].get_tensor(part) for part in parts]
        for (part, rows), tensor in zip(parts.items(), tensors, strict=True):
            require(tensor.shape == expected[rows].shape, f"{part} in --model {source} does not fit its config.json")
        return torch.cat(tensors)

    try:
        sharded = (folder / INDEX).exists() and not (folder / WEIGHTS).exists()
        names = set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()) if sharded else {WEIGHTS}
        opened = [safe_open(folder / name, "pt") for name in names]
        files = {key: file for file in opened for key in file.keys()}  # noqa: SIM118
        if config.tie_word_embeddings and "lm_head.weight" in files:  # as in transformers, a head of its own wins
            head, table = (files[key].get_tensor(key) for key in ("lm_head.weight", "model.embed_tokens.weight"))
            config.tie_word_embeddings = torch.equal(head, table)
        model = Transformer(config, vocab, device, dtype)
        step = (opened[0].metadata() or {}).get("nanomage_step")
        model.step = None if step is None else int(step)
        return model.fill(read)
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise UserError(f"the safetensors weights of --model {source} are missing or damaged: {error}") from error


def tensors(model: Transformer) -> Iterator[tuple[str, Tensor]]:
    """The weights under Hugging Face's names, any adapter merged in. Every process must read them all.

    Those that were trained are fp32. The others keep the dtype that they came in.
    """
    for name, _ in Transformer(model.config, model.vocab, model.device, model.dtype).named_parameters():
        weight, module = whole(model.get_parameter(name)), model.get_submodule(name.rpartition(".")[0])
        if isinstance(module, Linear) and module.adapted and name.endswith("weight"):
            weight = torch.addmm(weight.float(), whole(module.up), whole(module.down), alpha=LORA_SCALE)
        for part, rows in stored_as(name, model.config).items():
            yield part, weight[rows].cpu()


def save_weights(weights: dict[str, Tensor], step: int, file: Path) -> None:
    file.touch()
    mode = file.stat().st_mode  # that of any new file. safetensors would keep it from everyone else
    save_file(weights, file, {"format": "pt", "nanomage_step": str(step)})
    file.chmod(mode)


def copy_all_but_weights(start: Path, folder: Path) -> None:
    """The starting model's files as they are, so that whatever opened that folder reads the same in this one."""
    for pattern in [*SMALL_FILES, "additional_chat_templates/*"]:
        for file in start.glob(pattern):
            if file.is_file() and not file.name.endswith((".index.json", "adapter_config.json")):
                (folder / file.relative_to(start)).parent.mkdir(exist_ok=True)
                shutil.copyfile(file, folder / file.relative_to(start))
    config = json.loads((folder / "config.json").read_bytes())
    stated = config.keys() & {"dtype", "torch_dtype"}  # or transformers would round the training away on loading
    (folder / "config.json").write_text(json.dumps(config | dict.fromkeys(stated, "float32"), indent=2) + "\n")
