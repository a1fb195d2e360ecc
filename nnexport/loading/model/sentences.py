"""The layers that sentence-transformers puts after an encoder, built from its configuration files.

That library is not used to load them, because it imports whichever classes a repository names.
"""

import inspect
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path, PurePosixPath
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from transformers.utils import ModelOutput

from nnexport.errors import InputError
from nnexport.loading.messages import shown

Fetch = Callable[[str], Path | None]

# In the order in which several modes are concatenated.
_MODES = {"cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens"}
_MODES |= {"mean_sqrt_len_tokens": "mean_sqrt_len_tokens", "weightedmean": "weightedmean_tokens"}
_MODES |= {"lasttoken": "lasttoken"}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU")


@dataclass
class SentenceOutput(ModelOutput):
    last_hidden_state: Any = None
    pooler_output: Any = None
    hidden_states: Any = None
    attentions: Any = None
    sentence_embedding: Any = None


class Pooling(nn.Module):
    def __init__(self, modes: Sequence[str]) -> None:
        super().__init__()
        if unknown := [mode for mode in modes if mode not in _MODES] or ["none"] * (not modes):
            raise _unknown(f"the pooling mode {shown(unknown[0])}")
        self.modes = list(modes)

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        pooled = [self._pooled(mode, tokens, mask.unsqueeze(2).to(tokens.dtype)) for mode in self.modes]
        return torch.cat(pooled, 1) if pooled[1:] else pooled[0]

    @staticmethod
    def _pooled(mode: str, tokens: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        if mode == "max":
            return tokens.masked_fill(real == 0, -1e9).amax(1)
        if mode in ("cls", "lasttoken"):  # the first or the last real token, on whichever side the padding is
            rank = 1 if mode == "cls" else real.sum(1, keepdim=True)
            return (tokens * real * (real.cumsum(1) == rank)).sum(1)
        weights = real * torch.ones_like(real).cumsum(1) if mode == "weightedmean" else real
        total = weights.sum(1).clamp(min=1e-9)
        return (tokens * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class Normalize(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.normalize(x, dim=1)


def add_sentence_embedding(model: nn.Module, stack: Path, fetch: Fetch) -> str:
    """Add the output by a hook, so that the encoder's layers and outputs keep their names. Returns a note."""
    entries = [(entry["type"].rpartition(".")[2], entry["path"]) for entry in json.loads(stack.read_bytes())]
    kinds = [kind for kind, _ in entries]
    if kinds[:2] != ["Transformer", "Pooling"]:
        raise _unknown(f"the layers {shown(', '.join(kinds))}")
    pooling, *layers = (_layer(kind, folder, fetch) for kind, folder in entries[1:])
    model.add_module("sentence_pooling", pooling)
    model.add_module("sentence_head", nn.Sequential(*layers))
    model.register_forward_hook(_embed, with_kwargs=True)
    model.eval()
    return f"sentence_embedding is the embedding that sentence-transformers gives ({', '.join(kinds[1:])})."


def _embed(model: Any, args: tuple, kwargs: dict, output: Any) -> SentenceOutput:
    given = inspect.signature(model.forward).bind(*args, **kwargs).arguments
    tokens, mask = output["last_hidden_state"], given.get("attention_mask")
    pooled = model.sentence_pooling(tokens, torch.ones_like(tokens[..., 0]) if mask is None else mask)
    kept = {each.name: output.get(each.name) for each in fields(SentenceOutput)}
    embedding = model.sentence_head(pooled) if len(model.sentence_head) else pooled
    return SentenceOutput(**kept | {"sentence_embedding": embedding})


def _layer(kind: str, folder: str, fetch: Fetch) -> nn.Module:
    if kind in ("Normalize", "Dropout"):
        return Normalize() if kind == "Normalize" else nn.Identity()
    inside = not PurePosixPath(folder).is_absolute() and ".." not in PurePosixPath(folder).parts
    if kind not in ("Pooling", "Dense", "LayerNorm") or not inside:
        raise _unknown(f"the layer {shown(kind)} in {shown(folder)}")
    settings = json.loads(_required(fetch, folder, "config.json").read_bytes())
    if kind == "Pooling":
        modes = settings.get("pooling_mode") or [
            x for x, flag in _MODES.items() if settings.get(f"pooling_mode_{flag}")
        ]
        return Pooling([modes] if isinstance(modes, str) else modes)
    layer = nn.Sequential()
    if kind == "LayerNorm":
        layer.add_module("norm", nn.LayerNorm(settings["dimension"]))
    else:
        activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
        if activation not in _ACTIVATIONS:
            raise _unknown(f"the activation {shown(activation)}")
        sizes = settings["in_features"], settings["out_features"]
        layer.add_module("linear", nn.Linear(*sizes, bias=settings.get("bias", True)))
        layer.add_module("activation_function", getattr(nn, activation)())
    if stored := fetch(f"{folder}/model.safetensors"):
        layer.load_state_dict(safetensors.torch.load(stored.read_bytes()))
    else:
        layer.load_state_dict(
            torch.load(_required(fetch, folder, "pytorch_model.bin"), "cpu", weights_only=True)
        )
    return layer


def _required(fetch: Fetch, folder: str, name: str) -> Path:
    if found := fetch(f"{folder}/{name}"):
        return found
    raise FileNotFoundError(f"{folder}/{name} is missing")


def _unknown(what: str) -> InputError:
    return InputError(
        f"This sentence-transformers model has {what}, which nnexport cannot build, and its encoder "
        "alone gives another embedding. Wrap it in a module of your own in Python, and pass that to "
        "nnexport.optimize."
    )
