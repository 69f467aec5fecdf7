"""Tiny checkpoints with seeded random weights, built once and kept in the user's cache.

They write nonsense, and never end a free string by themselves: give them enums or bounded
strings, and a `max_tokens`.
"""

import json
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.support.model_files import cache_folder, glm_files, k3_files

_HEADS, _KV_HEADS, _HEAD_SIZE, _EXPERTS, _CONTEXT = 4, 2, 64, 4, 8192
_NARROW_WIDTH = 4096


def tiny_glm(files=None):
    """GLM-4.7's own architecture: a dense layer, a layer of experts and an MTP layer."""
    return _cached("tiny-glm", files or glm_files(), _glm)


def narrow_glm():
    """The tiny GLM on the commonest tokens alone. Triton's interpreter pays for every logit."""
    return tiny_glm(narrow_glm_files(_NARROW_WIDTH))


def idle_model(width=None):
    """One small layer that looks 128 tokens back, so that the engine costs next to nothing."""
    return _cached("idle-model", narrow_glm_files(width) if width else glm_files(), _one_layer)


def narrow_glm_files(width):
    def build(folder):
        shutil.copytree(glm_files(), folder, dirs_exist_ok=True)
        tokenizer = json.loads((folder / "tokenizer.json").read_text())
        model, added = tokenizer["model"], tokenizer["added_tokens"]
        count = width - 2 * len(added)
        model["vocab"] = kept = {text: at for text, at in model["vocab"].items() if at < count}
        model["merges"] = [
            pair for pair in model["merges"] if {*pair, "".join(pair)} <= kept.keys()
        ]
        moved = {}
        for token in added:
            moved[token["id"]] = token["id"] = kept.setdefault(token["content"], len(kept))
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        for path in (folder / "config.json", folder / "generation_config.json"):
            config = json.loads(path.read_text())
            config["eos_token_id"] = [moved[stop] for stop in config["eos_token_id"]]
            path.write_text(json.dumps(config | {"vocab_size": width}))

    recipe = Path(__file__).read_bytes() + f"{glm_files().name} {width}".encode()
    return cache_folder("narrow-glm-files", recipe, build)


def tiny_k3(files=None):
    """Kimi K3's markers on a Llama, since vLLM's CPU build cannot run K3's attention."""
    return _cached("tiny-k3", files or k3_files(), _llama)


def _cached(name, files, design):
    def build(folder):
        shutil.copytree(files, folder, dirs_exist_ok=True)
        config, weights = design(_common_config(files))
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})

    return cache_folder(name, Path(__file__).read_bytes() + files.name.encode(), build)


def _common_config(files):
    original = json.loads((files / "config.json").read_text())
    return {key: original[key] for key in ("vocab_size", "eos_token_id")} | {
        "num_hidden_layers": 2,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _KV_HEADS,
        "head_dim": _HEAD_SIZE,
        "intermediate_size": 128,
        "max_position_embeddings": _CONTEXT,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "dtype": "float32",
    }


class _Weights(dict):
    def __init__(self, vocab_size, hidden, layer_gain):
        self._random = np.random.default_rng(0)
        self._hidden, self._layer_gain = hidden, layer_gain
        self.matrix("model.embed_tokens", vocab_size, hidden)
        self.matrix("lm_head", vocab_size, hidden)
        self.norm("model.norm")

    def matrix(self, name, rows, columns, gain=1.0):
        values = self._random.standard_normal((rows, columns), dtype=np.float32)
        self[f"{name}.weight"] = values * np.float32(0.02 * gain)

    def norm(self, name):
        self[f"{name}.weight"] = np.ones(self._hidden, np.float32)

    def attention(self, layer):
        self.norm(f"{layer}.input_layernorm")
        self.norm(f"{layer}.post_attention_layernorm")
        for name, heads in (("q", _HEADS), ("k", _KV_HEADS), ("v", _KV_HEADS)):
            self.matrix(f"{layer}.self_attn.{name}_proj", heads * _HEAD_SIZE, self._hidden)
        self.matrix(
            f"{layer}.self_attn.o_proj", self._hidden, _HEADS * _HEAD_SIZE, self._layer_gain
        )

    def mlp(self, name):
        self.matrix(f"{name}.gate_proj", 128, self._hidden)
        self.matrix(f"{name}.up_proj", 128, self._hidden)
        self.matrix(f"{name}.down_proj", self._hidden, 128, self._layer_gain)


def _llama(config):
    weights = _Weights(config["vocab_size"], hidden=64, layer_gain=1.0)
    for layer in ("model.layers.0", "model.layers.1"):
        weights.attention(layer)
        weights.mlp(f"{layer}.mlp")
    own = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_size": 64}
    return config | own, weights


def _one_layer(config):
    llama, weights = _llama(config)
    own = {
        "architectures": ["MistralForCausalLM"],
        "model_type": "mistral",
        "num_hidden_layers": 1,
        "sliding_window": 128,
        "max_position_embeddings": 131_072,
    }
    return llama | own, {name: one for name, one in weights.items() if ".layers.1." not in name}


def _glm(config):
    hidden = 128
    # Weak layers leave the next token mostly to the last one's embedding. The MTP layer reads
    # that same embedding, so some of its drafts are right and some are not.
    weights = _Weights(config["vocab_size"], hidden, layer_gain=0.1)
    dense, sparse, mtp = (f"model.layers.{index}" for index in range(3))
    for layer in (dense, sparse, mtp):
        weights.attention(layer)
    weights.mlp(f"{dense}.mlp")
    for layer in (sparse, mtp):
        weights.matrix(f"{layer}.mlp.gate", _EXPERTS, hidden)
        weights[f"{layer}.mlp.gate.e_score_correction_bias"] = np.zeros(_EXPERTS, np.float32)
        weights.mlp(f"{layer}.mlp.shared_experts")
        for expert in range(_EXPERTS):
            weights.mlp(f"{layer}.mlp.experts.{expert}")
    for name in ("enorm", "hnorm", "shared_head.norm"):
        weights.norm(f"{mtp}.{name}")
    weights[f"{mtp}.eh_proj.weight"] = np.eye(hidden, 2 * hidden, dtype=np.float32)
    weights[f"{mtp}.embed_tokens.weight"] = weights["model.embed_tokens.weight"]
    weights[f"{mtp}.shared_head.head.weight"] = weights["lm_head.weight"]
    own = {
        "architectures": ["Glm4MoeForCausalLM"],
        "model_type": "glm4_moe",
        "hidden_size": hidden,
        "moe_intermediate_size": 128,
        "n_routed_experts": _EXPERTS,
        "n_shared_experts": 1,
        "num_experts_per_tok": 2,
        "first_k_dense_replace": 1,
        "num_nextn_predict_layers": 1,
    }
    return config | own, weights
