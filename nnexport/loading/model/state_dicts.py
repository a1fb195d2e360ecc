"""Match a state dict's keys to a model, and load it. A weight is never left as it was initialized."""

import shlex
from collections import Counter, OrderedDict, defaultdict

import torch
from torch import nn

from nnexport.errors import InputError
from nnexport.loading.messages import explained, listed, shown
from nnexport.loading.model.weight_sets import WeightSet, join

_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
# What trainers call the model, when they keep a loss or a metric beside it.
_MODEL_NAMES = {"model", "net", "network", "ema", "ema_model", "model_ema"}
_REMEDY = "Check that --code and --args build the model that was trained."


class ModelKeys:
    """The keys that a model needs, and how a checkpoint may spell them."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.tensors = model.state_dict(keep_vars=True)
        self.by_spelling = {_plain(key): key for key in self.tensors}
        if len(self.by_spelling) < len(self.tensors):  # the model has both `module.x` and `x`
            self.by_spelling = {}
        ties = defaultdict(list)
        for key, tensor in self.tensors.items():
            if torch.is_tensor(tensor) and not key.endswith("num_batches_tracked"):
                ties[id(tensor)].append(key)
        self.ties = list(ties.values())  # one key of each group is enough: safetensors stores only one

    def missing(self, weights: WeightSet) -> list[str]:
        return [keys[0] for keys in self.ties if not any(key in weights.tensors for key in keys)]

    def views(self, weights: WeightSet) -> list[WeightSet]:
        """`weights` under the model's own keys: once for each prefix that fits, or else the closest."""
        if weights.tensors.keys() == self.tensors.keys():
            return [weights]
        votes = Counter(prefix for key in weights.tensors for prefix in self._prefixes(key))
        ranked = [prefix for prefix, count in votes.most_common() if count >= len(self.ties)]
        fitting = [prefix for prefix in ranked if not self.missing(self._view(weights, prefix, []))]
        closest = [prefix for prefix, _ in votes.most_common(1)] or [""]
        return [self._view(weights, prefix, fitting) for prefix in fitting or closest]

    def load(self, weights: WeightSet, file: object, chosen: bool) -> list[str]:
        """Copy the weights in. `chosen` says that the user picked them, and so expects others beside them."""
        self._check_shapes(weights, file)
        state = OrderedDict(weights.tensors)
        for keys in self.ties:
            given = [key for key in keys if key in state]
            if any(not torch.equal(state[given[0]], state[key]) for key in given[1:]):
                raise InputError(f"The model ties {listed(given, 4)}, but in {file} they differ. {_REMEDY}")
            state.update({key: state[given[0]] for key in keys if given})
        state._metadata = weights.versions  # type: ignore[attr-defined]
        with explained(f"Cannot load {file} into {type(self.model).__name__}", _REMEDY):
            result = self.model.float().load_state_dict(state, strict=False, assign=self._is_empty())
        # torch's lists are the ones to trust, since a layer may translate the keys of its older versions.
        missing = [key for key in result.missing_keys if not key.endswith("num_batches_tracked")]
        if missing or result.unexpected_keys:
            raise self._mismatch(missing, result.unexpected_keys, file)
        if not weights.beside:
            return []
        if not chosen and weights.path.rpartition(".")[2] not in _MODEL_NAMES:
            raise InputError(
                f"Only part of {file} fits {type(self.model).__name__}, which has no place for "
                f"{listed(weights.beside, 4)}. {_REMEDY} To take just that part, "
                f"add --weights {shlex.quote(shown(weights.label))}."
            )
        return [f"Left out what is not part of the model: {listed(weights.beside, 4)}."]

    def _is_empty(self) -> bool:
        return any(parameter.is_meta for parameter in self.model.parameters())

    def _prefixes(self, key: str) -> list[str]:
        parts = self._spelling(key).split(".")
        known = self.by_spelling or self.tensors
        return [join(*parts[:cut]) for cut in range(len(parts)) if join(*parts[cut:]) in known]

    def _spelling(self, key: str) -> str:
        return _plain(key) if self.by_spelling else key

    def _view(self, weights: WeightSet, prefix: str, rivals: list[str]) -> WeightSet:
        def inside(key: str, prefix: str) -> str | None:
            key = self._spelling(key)
            return (
                key[len(prefix) :].lstrip(".") if not prefix or f"{key}.".startswith(f"{prefix}.") else None
            )

        view = WeightSet(join(weights.path, prefix), {})
        for key, tensor in weights.tensors.items():
            rest = inside(key, prefix)
            if rest in self.by_spelling or rest in self.tensors:
                view.tensors[self.by_spelling.get(rest, rest)] = tensor
            elif rest == "n_averaged" or any(inside(key, r) for r in rivals if r and r != prefix):
                continue  # an average's step count, or another set of the same weights
            elif rest is None:
                view.beside.append(key)
            else:
                view.tensors[rest] = tensor
        order = {key: place for place, key in enumerate(self.tensors)}
        view.tensors = dict(sorted(view.tensors.items(), key=lambda item: order.get(item[0], len(order))))
        for key, version in weights.versions.items():
            if (rest := inside(f"{key}.", prefix)) is not None:
                view.versions[rest.strip(".")] = version
        return view

    def _check_shapes(self, weights: WeightSet, file: object) -> None:
        wrong = [
            f"{key} is {list(saved.shape)} in the file and {list(own.shape)} in the model"
            for key, saved in weights.tensors.items()
            if torch.is_tensor(own := self.tensors.get(key)) and torch.is_tensor(saved)
            if not nn.parameter.is_lazy(own) and saved.shape != own.shape and saved.numel() * own.numel() != 1
        ]
        if wrong:
            raise InputError(
                f"{file} does not fit {type(self.model).__name__}: {listed(wrong, 2)}. {_REMEDY}"
            )
        for key, saved in weights.tensors.items():
            own = self.tensors.get(key)
            if isinstance(own, nn.Parameter) and saved.dtype in (torch.int8, torch.uint8) != own.dtype:
                raise InputError(f"{shown(key)} in {file} is already quantized. Give the float checkpoint.")

    def _mismatch(self, missing: list[str], unexpected: list[str], file: object) -> InputError:
        parts = [f"the file lacks {listed(missing, 4)}"] if missing else []
        parts += [f"the model has no place for {listed(unexpected, 4)}"] if unexpected else []
        name = type(self.model).__name__
        return InputError(f"The keys in {file} do not match {name}: {'; '.join(parts)}. {_REMEDY}")


def _plain(key: str) -> str:
    """The key without the steps that DataParallel, torch.compile and their kind insert."""
    *path, leaf = key.split(".")
    return ".".join([*(step for step in path if step not in _WRAPPERS), leaf])
