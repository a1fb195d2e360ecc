"""timm's models, from a `timm/NAME` on the Hugging Face hub or from a folder of the same files."""

import importlib.util
import json
from dataclasses import replace
from pathlib import Path

from nnexport.errors import InputError
from nnexport.loading.messages import explained, shown
from nnexport.loading.model.arguments import plain_settings
from nnexport.loading.model.checkpoints import Checkpoint
from nnexport.loading.model.hub import Repository, open_repository
from nnexport.loading.model.source import Source
from nnexport.loading.model.user_code import import_code
from nnexport.tensors import TensorSpec

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_NOT_FROM_A_FILE = ("pretrained", "checkpoint", "cache_dir", "model_name")


def is_timm(name: str) -> bool:
    if not Path(name).is_dir():
        return name.startswith("timm/")
    try:
        settings = json.loads(Path(name, "config.json").read_bytes())
        return {"architecture", "pretrained_cfg"} <= settings.keys() and "architectures" not in settings
    except (OSError, ValueError, AttributeError, RecursionError):  # whoever opens it next says what is wrong
        return False


def load_timm(name: str) -> Source:
    """The architecture comes from the installed timm, and the weights are read like any other state dict."""
    if importlib.util.find_spec("timm") is None:
        raise InputError(f"{name} is a timm model, and timm is not installed: pip install timm")
    code, repository = import_code("timm:create_model"), open_repository(name)
    with explained(f"Cannot load {name}", "Check that its files are complete."):
        settings = json.loads(_file(repository, ("config.json",)).read_bytes())
        architecture, trained = str(settings["architecture"]), settings.get("pretrained_cfg", settings)
        if ":" in architecture or not code.module.is_model(architecture):
            raise InputError(f"{name} is a {shown(architecture)}, which this timm lacks. Upgrade timm.")
        head = {key: settings[key] for key in ("num_classes", "global_pool") if key in settings}
        stored = plain_settings("", settings.get("model_args", {}) | head, False).values
        args = {key: x for key, x in stored.items() if not key.startswith(_NOT_FROM_A_FILE)}
        tagged = f"{architecture}.{trained.get('tag')}"  # a tag may change the input's size
        args["model_name"] = tagged if tagged in code.module.list_pretrained() else architecture
        hint = TensorSpec("x", ("batch", *map(int, trained.get("input_size", (3, 224, 224)))), "float32")
    weights = Checkpoint(_file(repository, _WEIGHTS), code, args, None)
    source = weights.open_safetensors() if weights.path.name == _WEIGHTS[0] else weights.open_pickle(False)
    return replace(source, name=repository.title, hints=[hint], repository=repository)


def _file(repository: Repository, choices: tuple[str, ...]) -> Path:
    if found := next(filter(None, map(repository.file, choices)), None):
        return found
    remedy = "Copy the whole folder." if repository.is_folder else "Check the name and the connection."
    raise InputError(f"{repository.name} holds no {' or '.join(choices)}. {remedy}")
