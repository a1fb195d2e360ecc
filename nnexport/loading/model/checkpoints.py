"""From what torch.save or safetensors wrote, to a module with its weights."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from nnexport.errors import InputError
from nnexport.keywords import FROM_PYTHON, arguments
from nnexport.loading.devices import on_cpu
from nnexport.loading.messages import DAMAGED, NeedsTrust, explained, failure, shown
from nnexport.loading.model import pickles
from nnexport.loading.model.arguments import (
    Arguments,
    StoredSettings,
    mismatch,
    stored_settings,
    ways_to_call,
)
from nnexport.loading.model.pickled_models import unpickle
from nnexport.loading.model.private_copy import clear_training_flags, conversion_notes
from nnexport.loading.model.source import Source
from nnexport.loading.model.state_dicts import ModelKeys, WeightSet, choose, find_weight_sets
from nnexport.loading.model.user_code import UserCode
from nnexport.paths import unchanged

_OF_A_SETTING = re.compile(r"KeyError|configuration has no|keyword argument|required .* argument")


@dataclass
class Checkpoint:
    """A file, and the flags that say how to read it."""

    path: Path
    code: UserCode | None
    args: Mapping[str, Any]
    weights: str | None

    def open_safetensors(self) -> Source:
        with explained(f"Cannot read {self.path}", DAMAGED), unchanged(self.path):
            content = safetensors.torch.load_file(self.path, backend="pread")  # mapped weights could change
        return self._assemble(content)

    def open_pickle(self, trusted: bool) -> Source:
        """Even a trusted file runs no code unless the model needs it: its trainer may not be installed."""
        try:
            with explained(f"Cannot read {self.path}", DAMAGED):
                return self._assemble(pickles.read_records(self.path), trusted)
        except NeedsTrust:
            if not trusted:
                raise
        return self._assemble(pickles.read_trusted(self.path, self.code), trusted)

    def _assemble(self, content: Any, trusted: bool = False) -> Source:
        sets = find_weight_sets(content)
        if not sets:
            if isinstance(content, pickles.Pickled):  # it may be a model that pickles in its own way
                unpickle(content, self.code, self.path)
            raise InputError(
                f"{self.path} holds no model and no named weights. "
                "Save one with torch.save(model) or torch.save(model.state_dict())."
            )
        modules = [each for each in sets if each.module is not None]
        if self.code and self.code.factory and sets[0].module is not content:
            return self._build_and_fill(self.code, stored_settings(content, trusted), sets)
        modules = [each for each in modules if each.tensors] or (modules if modules == sets else [])
        if not modules:
            raise self._needs_code()
        return self._whole_module(modules, [each for each in sets if each.module is None])

    def _build_and_fill(self, code: UserCode, stored: list[StoredSettings], sets: list[WeightSet]) -> Source:
        """The first way to call the constructor that fits the weights. Else, the error that got furthest."""
        failures: list[tuple[int, Arguments, InputError]] = []
        for way in ways_to_call(code.find_factory(), self.args, stored, code.classes()):
            model = None
            try:
                model = _build(code, way)
                # A state dict has no mode to tell of. Not eval(): some LoRA layers merge weights there.
                source = self._fill(clear_training_flags(model), sets)
            except NeedsTrust:
                raise
            except InputError as error:
                failures.append((_progress(model, error, way), way, error))
                continue
            if failed := [f for f in failures if f[1].taken and not way.taken]:
                _, first, cause = failed[0]
                why = str(cause).partition(". ")[0]
                source.notes.append(
                    f"Built without the checkpoint's '{shown(first.stored.path)}'. With it: {why}."
                )
            source.notes += way.notes()
            return source
        _, way, cause = max(failures, key=lambda entry: entry[0])
        used = [f"The checkpoint's '{shown(way.stored.path)}' was used; --args overrides it."] * bool(
            way.taken
        )
        raise InputError(" ".join([str(cause), *used, *way.gaps()])) from cause

    def _whole_module(self, modules: list[WeightSet], state_dicts: list[WeightSet]) -> Source:
        """A state dict beside a module may hold the trained weights, and the module only the architecture."""
        in_state_dict = self.weights and any(each.is_named(self.weights) for each in state_dicts)
        saved = modules[0] if in_state_dict else choose(modules, self.weights, self.path)
        model = saved.module
        if not isinstance(model, nn.Module):
            model = unpickle(model, self.code, self.path)
        if state_dicts and (in_state_dict or self.weights is None):
            return self._fill(model, [saved, *state_dicts])
        return Source(model, self.path.stem, notes=self._where(saved))

    def _fill(self, model: nn.Module, sets: list[WeightSet]) -> Source:
        keys = ModelKeys(model)
        views = [view for each in sets for view in keys.views(each)]
        named = [view for view in views if self.weights and view.is_named(self.weights)]
        fitting = [view for view in named or views if not keys.missing(view)]
        if fitting:
            chosen = choose(fitting, self.weights, self.path)
        else:  # loading the closest one says what is wrong with it
            chosen = min(named or views, key=lambda view: (len(keys.missing(view)), -len(view.tensors)))
        chosen.tensors = unpickle(
            chosen.tensors, self.code, self.path
        )  # a layer's extra state can be anything
        notes = self._where(chosen) + keys.load(chosen, self.path, chosen=self.weights is not None)
        dtypes = {t.dtype for t in chosen.tensors.values() if torch.is_tensor(t) and t.is_floating_point()}
        return Source(model, self.path.stem, notes=notes + conversion_notes(dtypes))

    def _where(self, weights: WeightSet) -> list[str]:
        if not weights.path or self.weights:
            return []
        return [f"Took the weights under '{shown(weights.path)}'; --weights picks others."]

    def _needs_code(self) -> InputError:
        classes = self.code.model_classes() if self.code else []
        code = f"{self.code.location if self.code else 'model.py'}:{classes[0] if classes else 'MyModel'}"
        line = shlex.join(["nnexport", "optimize", str(self.path), "--code", code])
        line += "\n`drift` and `inspect` take the same flags."
        line = arguments(["--code", code]) if FROM_PYTHON.get() else line
        if not self.code and (self.path.parent / "config.json").is_file():
            line += f"\nFor a Hugging Face model, give its folder: {shlex.quote(str(self.path.parent))}"
        return InputError(
            f"{self.path} is a state dict: it holds weights, but not the model's code. Name the class or "
            f"function that builds the model, with --args JSON if it takes arguments:\n  {line}"
        )


def _progress(model: nn.Module | None, error: InputError, way: Arguments) -> int:
    """How far a failed attempt got. A guessed config class that lacks a setting was the wrong guess."""
    if model is not None:
        return 2
    is_wrong_guess = isinstance(error.__cause__, AttributeError) and type(error.__cause__.obj) is way.guessed
    return int(error.__cause__ is not None and not is_wrong_guess)


def _build(code: UserCode, way: Arguments) -> nn.Module:
    factory, what = code.find_factory(), f"Cannot build {code.factory} from {code.location}"
    try:
        with on_cpu():
            arguments = way.make()
            problem = mismatch(factory, list(arguments))
            model = None if problem else factory(**arguments)
    except (Exception, SystemExit) as error:
        remedy = "The fault is in that code, or in a value that it was given."
        if isinstance(error, TypeError | AttributeError | KeyError) and _OF_A_SETTING.search(repr(error)):
            remedy = (
                "If that is one of the model's settings, add it or correct its name in the JSON of --args."
            )
        raise failure(what, error, remedy) from error
    if problem:
        raise InputError(f"{what}: {problem}")
    if not isinstance(model, nn.Module):
        raise InputError(
            f"{code.factory} returned a {type(model).__name__}. It must return the torch.nn.Module alone."
        ) from TypeError(type(model))
    return model
