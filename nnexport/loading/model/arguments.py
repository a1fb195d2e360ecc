"""The arguments that build a model: those of `--args`, over the settings that its checkpoint stores.

JSON and checkpoints hold dicts where a constructor may want a config object. The ways to call it are listed
here, likeliest first, and the first that builds a model which fits the weights is taken.
"""

import argparse
import contextlib
import dataclasses
import inspect
import itertools
import re
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import nn

from nnexport.loading.messages import listed, shown
from nnexport.loading.model.pickles import Pickled

_CONFIG = re.compile(
    r"(.*_)?(config|configs|conf|cfg|args|kwargs|opts?|options|hps?|h?params|hyper_?parameters|settings)"
)
_OF_MODEL = re.compile(r"model|net|arch|hyper|hparams")
_WORD = re.compile(r"[\w:-]{0,40}")  # too little for a path, an import or an expression
_DEEPEST = 6
_MOST_VALUES = 10_000
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


@dataclass
class StoredSettings:
    path: str = ""  # the keys that lead to them in the checkpoint; empty if there are none
    values: dict[str, Any] = field(default_factory=dict)
    withheld: list[str] = field(
        default_factory=list
    )  # objects, and text that a constructor might run or open


@dataclass
class Arguments:
    """One way to call the constructor."""

    make: Callable[[], dict[str, Any]]  # runs the user's config class, which may fail
    stored: StoredSettings
    taken: list[str]  # the stored settings that it uses
    missed: list[str]  # the withheld ones that it would have used
    guessed: type | None = None  # the config's class, if only its fields suggest it

    def notes(self) -> list[str]:
        taken = f"Built the model with the checkpoint's '{shown(self.stored.path)}': {listed(self.taken)}."
        return [f"{taken} --args overrides them."] * bool(self.taken) + self.gaps()

    def gaps(self) -> list[str]:
        text = f"Did not pass on the stored {listed(self.missed)}: only numbers and single words are"
        return [f"{text} taken from a file. Give what the model needs with --args."] * bool(self.missed)


class _AttributeDict(dict):
    """For code that reads `config.width`, and for code that reads `config["width"]`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the configuration has no '{name}'")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


def stored_settings(checkpoint: Any, trusted: bool) -> list[StoredSettings]:
    """Such as `model_args`, `args` or `hyper_parameters`. Those that speak of the model come first."""
    found = []
    for key, value in (_entries(checkpoint) or {}).items():
        if isinstance(key, str) and _CONFIG.fullmatch(key.lower()) and (entries := _entries(value)):
            inner = {f"{key}.{k}": x for k, x in entries.items() if _OF_MODEL.search(str(k)) and _entries(x)}
            found += [plain_settings(path, each, trusted) for path, each in (inner | {key: value}).items()]
    return sorted(found, key=lambda each: not _OF_MODEL.search(each.path))


def plain_settings(path: str, value: Any, trusted: bool) -> StoredSettings:
    """The values that are safe to hand to a constructor."""
    settings, count = StoredSettings(path), itertools.count()

    def plain(item: Any, depth: int) -> Any:
        if next(count) > _MOST_VALUES or depth > _DEEPEST:
            raise ValueError
        if type(item) in (list, tuple):
            return type(item)(plain(each, depth + 1) for each in item)
        if isinstance(item, Mapping) or (_entries(item) and (trusted is False or _is_namespace(item))):
            return table(item, depth + 1)
        is_word = isinstance(item, str) and _WORD.fullmatch(item)
        if is_word or isinstance(item, int | float | None) or (trusted and not _is_record(item)):
            return item
        raise ValueError

    def table(item: Any, depth: int) -> dict[str, Any]:
        values = {}
        for key, each in (_entries(item) or {}).items():
            try:
                values[key] = plain(each, depth)
            except ValueError:
                settings.withheld.append(str(key))
        return values

    settings.values = {key: item for key, item in table(value, 0).items() if isinstance(key, str)}
    return settings


def _is_record(value: Any) -> bool:
    return isinstance(value, Pickled) or (inspect.isclass(value) and issubclass(value, Pickled))


def _is_namespace(value: Any) -> bool:
    return isinstance(value, Pickled | argparse.Namespace | SimpleNamespace) or dataclasses.is_dataclass(
        value
    )


def _entries(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Pickled):
        entries = value.entries or value.state
        return entries if isinstance(entries, dict) and "_modules" not in entries else None
    if isinstance(value, Mapping):
        return value
    return getattr(value, "__dict__", None) if _is_namespace(value) and not inspect.isclass(value) else None


def ways_to_call(
    factory: Callable[..., Any],
    given: Mapping[str, Any],
    stored: Sequence[StoredSettings],
    classes: Sequence[type],
) -> Iterator[Arguments]:
    """`classes` are those of the user's code, among which an unannotated config's may be."""
    constructor = _Constructor(factory, classes)
    for settings in stored:
        yield from (way for way in constructor.ways(given, settings) if way.taken or way.missed)
    yield from constructor.ways(given, StoredSettings())


class _Constructor:
    def __init__(self, factory: Callable[..., Any], classes: Sequence[type]) -> None:
        self.parameters, self.hints = _parameters(factory), _hints(factory)
        self.is_open = _takes_any(factory)
        self.classes = [kind for kind in classes if _is_config_class(kind)]

    def ways(self, given: Mapping[str, Any], stored: StoredSettings) -> Iterator[Arguments]:
        # The weights are about to be replaced, so no others are to be fetched.
        values = {key: x for key, x in stored.values.items() if key != "pretrained"}
        named = {key: x for key, x in values.items() if key in self.parameters}
        lacking = [name for name in _required(self.parameters) if name not in named and name not in given]
        configs = [name for name in self.parameters if self._config_class(name) or _CONFIG.fullmatch(name)]
        nested = [name for name in self.parameters if isinstance(given.get(name, named.get(name)), Mapping)]
        absent = [name for name in configs if name not in named and name not in given]
        # The parameter that stands for all the settings, rather than for one of them.
        whole = next((name for name in (*lacking, *nested, *absent) if name in configs), None)
        if whole and (values or given):
            yield from self._with_config(whole, given, stored, values)
        for base in (values, named) if self.is_open and values != named else (named,):
            if nested and nested[0] != whole:
                yield from self._with_config(nested[0], given, stored, base, is_whole=False)
            taken = [key for key in base if key not in given]
            missed = [key for key in stored.withheld if key in self.parameters and key not in given]
            yield Arguments(partial(self._converted, base | dict(given)), stored, taken, missed)
        if not whole and len(lacking) == 1 and lacking[0] not in self.hints and (values or given):
            yield from self._with_config(lacking[0], given, stored, values)

    def _with_config(
        self,
        name: str,
        given: Mapping[str, Any],
        stored: StoredSettings,
        values: Mapping[str, Any],
        is_whole: bool = True,
    ) -> Iterator[Arguments]:
        """With a config object for the parameter `name`."""
        if not isinstance(own := given.get(name, {}), Mapping):
            return
        loose = {
            key: x
            for key, x in given.items()
            if key not in self.parameters and is_whole and name not in given
        }
        own = loose | dict(own)
        saved = values[name] if isinstance(values.get(name), Mapping) else values if is_whole else {}
        base = {key: x for key, x in values.items() if key in self.parameters and key not in given}
        others = {key: x for key, x in (base | dict(given)).items() if key != name and key not in loose}
        annotated = self._config_class(name)
        fitting = [
            kind for kind in self.classes if own.keys() <= _fields(kind) and _fields(kind) & {*own, *saved}
        ]
        fitting.sort(key=lambda kind: -len(_fields(kind) & {*own, *saved}))
        guessed = [*(fitting if is_whole else ()), _AttributeDict, argparse.Namespace]
        for kind in [annotated] if annotated else guessed:
            takes_all = not _fields(kind) or _takes_any(kind)
            used = {key: x for key, x in saved.items() if takes_all or key in _fields(kind)}
            missed = [
                key for key in stored.withheld if key not in own and (takes_all or key in _fields(kind))
            ]

            def make(kind: type = kind, used: dict[str, Any] = used) -> dict[str, Any]:
                return self._converted(others) | {name: _config(kind, used | own)}

            taken = [key for key in dict.fromkeys((*used, *base)) if key not in own and key != name]
            yield Arguments(make, stored, taken, missed, kind if kind in fitting and not annotated else None)

    def _config_class(self, name: str) -> type | None:
        default = type(self.parameters[name].default)
        return _config_class(self.hints.get(name)) or (default if dataclasses.is_dataclass(default) else None)

    def _converted(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {key: _as_annotated(self.hints.get(key), x) for key, x in values.items()}


def _config(kind: type, values: Mapping[str, Any]) -> Any:
    if kind in (_AttributeDict, argparse.Namespace, SimpleNamespace):
        return kind(**{key: _with_attributes(x) for key, x in values.items()})
    hints = _hints(kind)
    values = {key: _as_annotated(hints.get(key), x) for key, x in values.items()}
    if _parameters(kind) or _takes_any(kind):
        return kind(**values)
    config = kind()  # its settings are class attributes
    vars(config).update(values)
    return config


def _with_attributes(value: Any) -> Any:
    is_table = isinstance(value, Mapping) and all(isinstance(key, str) for key in value)
    return _config(_AttributeDict, value) if is_table else value


def _as_annotated(hint: Any, value: Any) -> Any:
    return _config(kind, value) if isinstance(value, Mapping) and (kind := _config_class(hint)) else value


def _config_class(hint: Any) -> type | None:
    """The class in an annotation such as `Config` or `Config | None`."""
    is_union = "Union" in str(typing.get_origin(hint))
    return next(filter(_is_config_class, typing.get_args(hint) if is_union else [hint]), None)


def _is_config_class(kind: Any) -> bool:
    if not inspect.isclass(kind) or issubclass(kind, nn.Module | Mapping):
        return False
    is_library = kind.__module__.partition(".")[0] in (
        "builtins",
        "typing",
        "torch",
        "collections",
        "pathlib",
    )
    return not is_library and (kind in (argparse.Namespace, SimpleNamespace) or bool(_fields(kind)))


def _fields(kind: type) -> set[str]:
    if kind in (_AttributeDict, argparse.Namespace, SimpleNamespace):
        return set()
    members = (name for name, x in inspect.getmembers_static(kind) if not callable(x) and name[0] != "_")
    return set(_parameters(kind) or members)


def _signature(factory: Callable[..., Any]) -> list[inspect.Parameter]:
    with contextlib.suppress(ValueError, TypeError):  # compiled code shows none
        return list(inspect.signature(factory).parameters.values())
    return []


def _parameters(factory: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    return {each.name: each for each in _signature(factory) if each.kind in _NAMED}


def _takes_any(factory: Callable[..., Any]) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in _signature(factory))


def _required(parameters: Mapping[str, inspect.Parameter]) -> list[str]:
    return [name for name, each in parameters.items() if each.default is each.empty]


def _hints(factory: Any) -> dict[str, Any]:
    is_plain_class = inspect.isclass(factory) and not dataclasses.is_dataclass(factory)
    with contextlib.suppress(Exception):  # an annotation may name what is imported for type checkers alone
        return typing.get_type_hints(factory.__init__ if is_plain_class else factory)
    return {name: x.annotation for name, x in _parameters(factory).items() if x.annotation is not x.empty}


def mismatch(factory: Callable[..., Any], names: Sequence[str]) -> str | None:
    """What is wrong with calling `factory` with arguments of these names, and how to fix it."""
    parameters = _parameters(factory)
    if unknown := [name for name in names if name not in parameters and not _takes_any(factory)]:
        return f"it has no argument {listed(unknown)}. Its arguments are: {listed(parameters, 20) or 'none'}."
    if lacking := [name for name in _required(parameters) if name not in names]:
        example = ", ".join(f'"{x}": {"{...}" if _CONFIG.fullmatch(x) else "..."}' for x in lacking)
        return f"it needs {listed(lacking)}. Add that to --args, as JSON: '{{{example}}}'."
    return None
