"""What sentence-transformers adds to a model of transformers, built from its configuration files.

That library is not used to load them, because it imports whichever classes a repository names. A setting that
would change its answer is either applied here, or refused by name.
"""

import inspect
import json
from collections.abc import Callable, Collection, Sequence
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
from nnexport.loading.raw.processors import (
    ACTIVATIONS,
    SENTENCE_SETTINGS,
    cross_encoder_activation,
    default_prompt,
    read_settings,
)

# In the order in which several modes are concatenated.
_MODES = {"cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens"}
_MODES |= {"mean_sqrt_len_tokens": "mean_sqrt_len_tokens", "weightedmean": "weightedmean_tokens"}
_MODES |= {"lasttoken": "lasttoken"}
_ENCODERS = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_ENCODER_FILES = [f"sentence_{name}_config.json" for name in _ENCODERS]
_TASKS = {"feature-extraction": "last_hidden_state", "sequence-classification": "logits"}
_TOKENIZER_OPTIONS = ("model_max_length", "padding_side", "truncation_side", "do_lower_case")
# These choose kernels, or apply only to a call that names a task. `encode` and `predict` name none.
_NO_EFFECT = {
    "unpad_inputs",
    "query_length",
    "document_length",
    "attn_implementation",
    "dtype",
    "torch_dtype",
}
_NO_EFFECT |= {"trust_remote_code", "use_fast"}


@dataclass
class SentenceOutput(ModelOutput):
    last_hidden_state: Any = None
    pooler_output: Any = None
    hidden_states: Any = None
    attentions: Any = None
    sentence_embedding: Any = None


class Pooling(nn.Module):
    """It leaves out the first `skipped` tokens of each text, which are those of a prompt."""

    def __init__(self, modes: Sequence[str], skipped: int) -> None:
        super().__init__()
        if unknown := [mode for mode in modes if mode not in _MODES]:
            raise _unknown(f"the pooling mode {shown(unknown[0])}")
        self.modes, self.skipped = list(modes), skipped

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        pooled = [self._pooled(mode, tokens, mask.unsqueeze(2).to(tokens.dtype)) for mode in self.modes]
        return torch.cat(pooled, 1) if pooled[1:] else pooled[0]

    def _pooled(self, mode: str, tokens: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
        real = text * (text.cumsum(1) > self.skipped) if self.skipped else text
        if mode == "max":
            return tokens.masked_fill(real == 0, -1e9).amax(1)
        if mode in ("cls", "lasttoken"):  # the first or the last real token, on whichever side the padding is
            rank = 1 if mode == "cls" else real.sum(1, keepdim=True)
            return (tokens * real * (real.cumsum(1) == rank)).sum(1)
        weights = real * text.cumsum(1) if mode == "weightedmean" else real
        total = weights.sum(1).clamp(min=1e-9)
        return (tokens * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class Dense(nn.Module):
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        name, sizes = (
            settings.get("activation_function", "torch.nn.Tanh"),
            (settings["in_features"], settings["out_features"]),
        )
        activation = getattr(nn, name.rpartition(".")[2], None) if name.startswith("torch.") else None
        if not (inspect.isclass(activation) and issubclass(activation, nn.Module)):
            raise _unknown(f"the activation {shown(name)}")
        self.linear, self.activation_function = nn.Linear(*sizes, settings.get("bias", True)), activation()
        self.residual: nn.Module | None = None
        if settings.get("use_residual"):
            self.residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.activation_function(self.linear(x))
        return y if self.residual is None else y + self.residual(x)


class Normalize(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.normalize(x, dim=1)


class Truncate(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x[:, : self.size]


class SentenceStack:
    """The layers in `modules.json`: an encoder and what follows it, or a cross-encoder's classifier alone."""

    def __init__(self, listing: Path, fetch: Callable[[str], Path | None]) -> None:
        entries = json.loads(listing.read_bytes())
        for name in (x["type"] for x in entries if not x["type"].startswith("sentence_transformers.")):
            raise _unknown(f"the layer {shown(name)}")  # its own code, even if a stock layer has that name
        self.layers = [(x["type"].rpartition(".")[2], PurePosixPath(x["path"])) for x in entries]
        self._entries, self._fetch, self.settings = entries, fetch, read_settings(fetch(SENTENCE_SETTINGS))
        self.kinds = [kind for kind, _ in self.layers]
        if any(path.is_absolute() or ".." in path.parts for _, path in self.layers):
            raise _unknown("a layer outside its folder")
        root = self.layers[0][1]  # early releases kept the encoder in a subfolder
        self.subfolder = str(root) if root.parts and fetch(str(root / "config.json")) else ""
        self._file = next(
            filter(None, (fetch(str(PurePosixPath(self.subfolder, x))) for x in _ENCODER_FILES)), None
        )
        encoder = read_settings(self._file)
        task = encoder.pop("transformer_task", "feature-extraction")
        self.embeds = task == "feature-extraction"
        if task not in _TASKS or self.kinds[:2] != ["Transformer", *["Pooling"] * self.embeds]:
            raise _unknown(f"the layers {shown(', '.join(self.kinds))} for {shown(task)}")
        for modality, call in encoder.pop("modality_config", {}).items():
            if modality == "message" or call != {"method": "forward", "method_output_name": _TASKS[task]}:
                raise _unknown(f"the setting modality_config.{shown(modality)}")
        self.lower_case = bool(encoder.pop("do_lower_case", False))
        options = encoder.pop("tokenizer_args", {}) | encoder.pop("processor_kwargs", {})
        self.tokenizer_options = {name: options.pop(name) for name in _TOKENIZER_OPTIONS if name in options}
        processing, longest = encoder.pop("processing_kwargs", {}), encoder.pop("max_seq_length", None)
        options |= processing.get("text", {}) | processing.get("common", {})
        if (
            longest := options.pop("max_length", None)
            or self.tokenizer_options.get("model_max_length")
            or longest
        ):
            self.tokenizer_options["model_max_length"] = longest
        for name in ("model_args", "model_kwargs", "config_args", "config_kwargs"):
            options |= encoder.pop(name, {})
        _refuse_others(encoder | options, {"module_output_name", *_NO_EFFECT})

    def attach(self, model: Any, tokenizer: Callable[[], Any]) -> list[str]:
        """A hook adds the output, so the encoder's layers and outputs keep their names. Returns notes."""
        prompt = default_prompt(self.settings)
        notes = [
            f"Texts get the default prompt {prompt!r}. Put it first if you tokenize them yourself."
        ] * bool(prompt)
        if not self.embeds:
            name = cross_encoder_activation(model.config.to_dict(), self.settings) or "Identity"
            if name.rpartition(".")[2] not in ACTIVATIONS:
                raise _unknown(f"the activation {shown(name)}")
            return notes
        pooling = read_settings(self._required(self.layers[1][1], "config.json"))
        modes = pooling.get("pooling_mode") or [x for x in _MODES if pooling.get(f"pooling_mode_{_MODES[x]}")]
        skipped = 0
        if prompt and not pooling.get("include_prompt", True):
            ids = (words := tokenizer())(prompt)["input_ids"]
            skipped = len(ids) - (ids[-1] in words.all_special_ids)
        elif not pooling.get("include_prompt", True):
            notes.append(
                "include_prompt is off, and there is no default prompt: one that you add is pooled too."
            )
        layers = [self._layer(*layer) for layer in self.layers[2:]]
        layers += [Truncate(size)] if (size := self.settings.get("truncate_dim")) else []
        model.sentence_pooling = Pooling([modes] if isinstance(modes, str) else modes or ["mean"], skipped)
        model.sentence_head = nn.Sequential(*layers)
        model.register_forward_hook(_embed, with_kwargs=True)
        model.eval()
        which = ", ".join(self.kinds[1:])
        return [f"sentence_embedding is the embedding that sentence-transformers gives ({which}).", *notes]

    def save(self, folder: Path) -> None:
        """With these files, sentence-transformers puts the same layers after the result's ONNX file."""
        places = ["", *(f"{n}_{kind}" for n, kind in enumerate(self.kinds) if n)]
        entries = [entry | {"path": place} for entry, place in zip(self._entries, places, strict=True)]
        (folder / "modules.json").write_text(json.dumps(entries, indent=1))
        files = {SENTENCE_SETTINGS: self._fetch(SENTENCE_SETTINGS), _ENCODER_FILES[0]: self._file}
        for (kind, path), place in zip(self.layers[1:], places[1:], strict=True):
            files[f"{place}/config.json"] = self._fetch(str(path / "config.json"))
            if kind in ("Dense", "LayerNorm"):
                files[f"{place}/{self._weights(path).name}"] = self._weights(path)
        for name, file in files.items():
            if file:
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_bytes(file.read_bytes())

    def _layer(self, kind: str, folder: PurePosixPath) -> nn.Module:
        if kind not in ("Normalize", "Dropout", "Dense", "LayerNorm"):
            raise _unknown(f"the layer {shown(kind)}")
        settings = read_settings(self._fetch(str(folder / "config.json")) if folder.parts else None)
        for name in ("module_input_name", "module_output_name"):
            if settings.get(name) not in (None, "sentence_embedding"):
                raise _unknown(f"a {kind} layer whose {name} is {shown(settings[name])}")
        if kind in ("Normalize", "Dropout"):
            return Normalize() if kind == "Normalize" else nn.Identity()
        layer: nn.Module = Dense(settings) if kind == "Dense" else nn.Sequential()
        if kind == "LayerNorm":
            layer.add_module("norm", nn.LayerNorm(settings["dimension"]))
        if (file := self._weights(folder)).suffix == ".safetensors":
            layer.load_state_dict(safetensors.torch.load(file.read_bytes()))
        else:
            layer.load_state_dict(torch.load(file, "cpu", weights_only=True))
        return layer

    def _weights(self, folder: PurePosixPath) -> Path:
        return self._fetch(str(folder / "model.safetensors")) or self._required(folder, "pytorch_model.bin")

    def _required(self, folder: PurePosixPath, name: str) -> Path:
        if found := self._fetch(str(folder / name)):
            return found
        raise FileNotFoundError(f"{folder / name} is missing")


def _embed(model: Any, args: tuple, kwargs: dict, output: Any) -> SentenceOutput:
    given = inspect.signature(model.forward).bind(*args, **kwargs).arguments
    tokens, mask = output["last_hidden_state"], given.get("attention_mask")
    pooled = model.sentence_pooling(tokens, torch.ones_like(tokens[..., 0]) if mask is None else mask)
    kept = {each.name: output.get(each.name) for each in fields(SentenceOutput)}
    embedding = model.sentence_head(pooled) if len(model.sentence_head) else pooled
    return SentenceOutput(**kept | {"sentence_embedding": embedding})


def _refuse_others(settings: dict[str, Any], known: Collection[str]) -> None:
    if unknown := [name for name, value in settings.items() if name not in known and value is not None]:
        raise _unknown(f"the setting {shown(unknown[0])}")


def _unknown(what: str) -> InputError:
    return InputError(
        f"This sentence-transformers model has {what}, which nnexport cannot apply, and without it the model "
        "gives other answers. Wrap it in a module of your own in Python, and pass that to nnexport.optimize."
    )
