"""Open whatever the user gave as the model, then copy it, put it in eval mode and check it."""

import os
import tarfile
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn
from torch.export import ExportedProgram

from nnexport.errors import InputError
from nnexport.loading.messages import DAMAGED, explained, listed
from nnexport.loading.model import huggingface
from nnexport.loading.model.checkpoints import Checkpoint
from nnexport.loading.model.exported import rebuild
from nnexport.loading.model.hub import could_be_hub_name
from nnexport.loading.model.private_copy import clear_training_flags, freeze_weights, private_copy, unwrap
from nnexport.loading.model.pt2_archive import read_program
from nnexport.loading.model.script_archive import read_script
from nnexport.loading.model.source import (
    MAX_STRUCTURE_BYTES,
    MAX_WEIGHT_BYTES,
    Source,
    check_size,
    check_structure,
    check_values,
    sanitize_names,
    take_missing,
)
from nnexport.loading.model.timm_models import is_timm, load_timm
from nnexport.loading.model.torchscript import convert_script
from nnexport.loading.model.user_code import import_code
from nnexport.paths import checked_path

FileKind = Literal["pickle", "safetensors", "exported", "torchscript"]

_EXPECTED = "Give a file written by torch.save, torch.export.save, torch.jit.save or safetensors."


def load_model(
    model: nn.Module | ExportedProgram | str | os.PathLike[str],
    *,
    code: str | os.PathLike[str] | None = None,
    args: Mapping[str, Any] | None = None,
    trust_pickle: bool = False,
    weights: str | None = None,
) -> Source:
    """Open a module, an exported program, a file, or a Hugging Face folder, NAME or NAME@REVISION.

    The keywords are the flags of the same names. No code from a file runs unless `trust_pickle` is set.
    """
    if trust_pickle not in (True, False, None):  # "no" would count as true
        raise InputError(f"trust_pickle must be True or False, not {trust_pickle!r}.")
    if not isinstance(weights, str | None):
        raise InputError(f"--weights takes the name of a set of weights, not a {type(weights).__name__}.")
    if code is not None:
        checked_path("--code", code)
    user_code = import_code(os.fspath(code)) if code else None
    if args is not None and not isinstance(args, Mapping):
        raise InputError("""--args must be a JSON object of keyword arguments, such as '{"classes": 10}'.""")
    if args and not (user_code and user_code.factory):
        raise InputError("--args are the arguments of a class or function. Name it with --code FILE.py:NAME.")
    if not isinstance(model, str | os.PathLike):
        return _prepare(_from_object(model))
    path = checked_path("the model", os.path.expanduser(model))
    if os.path.isdir(path):
        source = _pretrained(str(path))
    elif os.path.exists(path):
        source = _from_file(Checkpoint(path, user_code, args or {}, weights), trust_pickle)
    elif not user_code and could_be_hub_name(os.fspath(model)):
        source = _pretrained(os.fspath(model))
    elif "@" in path.name and os.path.exists(local := str(path).rpartition("@")[0]):
        raise InputError(
            f"There is no file {path}, and only a hub model has revisions. Give {local} alone or, for the "
            "hub's model of that name, run this in another directory."
        )
    else:
        raise InputError(f"There is no file {path}. Check the path.")
    return _prepare(source)


def _pretrained(name: str) -> Source:
    return load_timm(name) if is_timm(name) else huggingface.load_pretrained(name)


def _from_object(model: object) -> Source:
    if isinstance(model, ExportedProgram):
        return rebuild(model)
    if isinstance(model, torch.jit.ScriptModule):
        return convert_script(model, None, trusted=True)
    if isinstance(model, nn.Module):
        return Source(model, type(unwrap(model)).__name__)
    remedy = "Load it into its model first." if isinstance(model, Mapping) else "Give one of those."
    raise InputError(
        f"The model must be a torch.nn.Module, an ExportedProgram or a path, "
        f"not a {type(model).__name__}. {remedy}"
    )


def _from_file(file: Checkpoint, trusted: bool) -> Source:
    kind = _identify(file.path)
    if kind == "exported":
        return rebuild(read_program(file.path, trusted), file.path.stem)
    if kind == "torchscript":
        return convert_script(read_script(file.path, trusted), file.path.stem, trusted)
    return file.open_pickle(trusted) if kind == "pickle" else file.open_safetensors()


@explained("Cannot copy the model for export", "Check that it is complete, and runs in PyTorch.")
def _prepare(source: Source) -> Source:
    check_structure(source.module)
    missing = take_missing(source.module)
    module, notes = private_copy(source.module)
    if missing:
        notes.append(
            f"The checkpoint lacks {listed(missing.keys, 4)}, which no exported output may depend on."
        )
    if any(each.training for each in module.modules()):
        notes.append("The model was in training mode; it is evaluated in eval mode.")
    module.eval()
    clear_training_flags(module)  # in case a class overrides train()
    notes += freeze_weights(module)
    check_values(module)
    sanitize_names(module)
    hints = huggingface.adapt(module) or source.hints
    is_stock = source.repository and huggingface.is_pretrained(module)  # so it has no hooks to lose
    given = None if is_stock else source.module
    return replace(
        source, module=module, hints=hints, notes=source.notes + notes, given=given, missing=missing
    )


def _identify(path: Path) -> FileKind:
    """Tell what a file is from its content, since suffixes such as .pt are used for everything."""
    if not path.is_file():
        raise InputError(f"{path} is not a regular file. {_EXPECTED}")
    with explained(f"Cannot read {path}", "Check its permissions."), path.open("rb") as file:
        head = file.read(64)
    if not head:
        raise InputError(f"{path} is empty. Copy or save it again.")
    if head.startswith(b"PK\x03\x04"):
        return _identify_archive(path)
    if head[8:10] == b'{"':
        return "safetensors"
    with explained(f"Cannot read {path}", DAMAGED):
        is_tar = tarfile.is_tarfile(path)
    if is_tar:
        raise InputError(f"{path} is a tar archive. Unpack it, and give the model file inside.")
    if head.startswith(b"\x80"):
        return "pickle"
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the model. Fetch it with: git lfs pull")
    if path.suffix == ".onnx":
        raise InputError(f"{path} is already ONNX. Give the PyTorch model that it was exported from.")
    raise InputError(f"{path} is not a PyTorch model file. {_EXPECTED}")


def _identify_archive(path: Path) -> FileKind:
    with explained(f"Cannot open {path}", DAMAGED), zipfile.ZipFile(path) as archive:
        sizes = {entry.filename: entry.file_size for entry in archive.infolist()}
    check_size(f"Unpacking {path}", sum(sizes.values()), MAX_WEIGHT_BYTES)
    structure = sum(size for name, size in sizes.items() if name.endswith((".pkl", ".json", ".py")))
    check_size(f"The structure of {path}, without its weights,", structure, MAX_STRUCTURE_BYTES)
    names = {name.partition("/")[2] for name in sizes}  # torch puts everything under one root folder
    if "archive_format" in names:
        return "exported"
    if "constants.pkl" in names:
        return "torchscript"
    if "data.pkl" in names:
        return "pickle"
    if "serialized_exported_program.json" in sizes:
        raise InputError(f"{path} was exported by torch 2.7 or older. Export it again with a current torch.")
    raise InputError(f"{path} is a zip archive, but not a PyTorch model. {_EXPECTED}")
