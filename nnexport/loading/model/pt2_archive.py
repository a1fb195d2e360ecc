"""Read a .pt2 without torch.export.load, which unpickles freely and loads any compiled library inside.

torch's deserializer passes shape expressions to `eval`, writes the graph's names into Python source and runs
it, looks operators up anywhere under `torch`, and imports the modules that input and output structures
name. So each of these is checked first, or replaced by something plain.
"""

import ast
import io
import json
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from nnexport import torch_private
from nnexport.errors import InputError
from nnexport.loading.messages import DAMAGED, explained, listed, needs_trust
from nnexport.loading.model import pickles
from nnexport.loading.model.operators import only_computes
from nnexport.paths import reading

_SCALAR_TARGETS = re.compile(
    r"_operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|pos|abs|eq|ne|lt|le|gt|ge|and_|or_"
    r"|lshift|rshift)|math\.(trunc|ceil|floor)|torch\._?sym_[a-z0-9]+"
    r"|torch\.ops\.higher_order\.(cond|while_loop|scan|map_impl|wrap_with_set_grad_enabled|wrap_with_autocast)"
)
_SHAPE_FUNCTIONS = re.compile(
    r"Symbol|Integer|Float|Rational|Add|Mul|Pow|Max|Min|Abs|And|Or|Not|Eq|Ne|Equality|Unequality|Piecewise"
    r"|ExprCondPair|(Strict)?(Less|Greater)Than|(Python)?Mod|ModularIndexing|Where|[LR]Shift|PowByNatural"
    r"|(Floor|Ceil|Clean|FloatTrue|IntTrue)Div|(Ceil|Floor|Trunc|Round)ToInt|(Trunc)?ToFloat|FloatPow"
    r"|RoundDecimal|Identity|floor|ceiling|true|false|oo|[a-z]{1,2}\d+"
)
_SHAPE_SYNTAX = (ast.Expression, ast.Call, ast.keyword, ast.Load, ast.Tuple, ast.BinOp, ast.UnaryOp)
_SHAPE_TEXT = re.compile(r"[a-z]{1,2}\d+|-?[\d.]+(e[+-]?\d+)?")  # a symbol's name, or a float's digits


def read_program(path: Path, trusted: bool) -> ExportedProgram:
    remedy = f"{DAMAGED} A file from a newer torch needs that torch."
    with explained(f"Cannot read {path}", remedy), reading(path) as stream, zipfile.ZipFile(stream) as file:
        archive = _Archive(file, trusted)
        name = archive.program_name(path)
        program = _sanitized(json.loads(archive.read(f"models/{name}.json")), archive.refused)
        weights, constants = archive.tensors("weights", name), archive.tensors("constants", name)
        if archive.refused and not trusted:
            refused = listed(dict.fromkeys(archive.refused), 4)
            raise needs_trust(f"{path} holds more than tensors and torch's operators: {refused}")
        return torch_private.deserialize_program(program, weights, constants)


class _Archive:
    def __init__(self, file: zipfile.ZipFile, trusted: bool) -> None:
        self.file, self.trusted = file, trusted
        self.entries = {name.partition("/")[2]: name for name in file.namelist()}
        self.refused: list[str] = []

    def read(self, name: str) -> bytes:
        return self.file.read(self.entries[name])

    def program_name(self, path: Path) -> str:
        names = [Path(name).stem for name in self.entries if name.startswith("models/")]
        if not names:
            raise InputError(f"{path} holds compiled code, not a graph. Save one with torch.export.save.")
        if len(names) > 1 and "model" not in names:
            raise InputError(
                f"{path} holds several programs: {listed(names, 4)}. Save one with torch.export.save."
            )
        return "model" if "model" in names else names[0]

    def tensors(self, kind: str, program: str) -> dict[str, Any]:
        folder = f"data/{kind}"
        if f"{folder}/{program}.pt" in self.entries:  # torch 2.8 pickled them all together
            table = self._unpickle(f"{folder}/{program}.pt")
            if not isinstance(table, dict) and not self.refused:  # torch would unpickle it a second time
                raise ValueError(f"its {kind} have no names")
            return table
        tensors: dict[str, Any] = {}
        buffers: dict[str, torch.Tensor] = {}  # tied weights share a record
        for name, entry in json.loads(self.read(f"{folder}/{program}_{kind}_config.json"))["config"].items():
            record = f"{folder}/{entry['path_name']}"
            if entry["use_pickle"]:
                tensors[name] = self._unpickle(record)
                continue
            if record not in buffers:
                data = bytearray(self.read(record))
                buffers[record] = torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0)
            tensor = _view(buffers[record], entry["tensor_meta"])
            tensors[name] = torch.nn.Parameter(tensor, requires_grad=False) if entry["is_param"] else tensor
        return tensors

    def _unpickle(self, record: str) -> Any:
        if self.trusted:
            return torch.load(io.BytesIO(self.read(record)), map_location="cpu", weights_only=False)
        value = pickles.read_records(self.read(record))
        if not all(map(torch.is_tensor, value.values() if isinstance(value, dict) else [value])):
            self.refused.append(f"a pickled object in {record}")
        return value


def _view(data: torch.Tensor, meta: dict[str, Any]) -> torch.Tensor:
    dtype = torch_private.serialized_dtype(meta["dtype"])
    sizes, strides = ([each["as_int"] for each in meta[key]] for key in ("sizes", "strides"))
    if 0 in sizes:
        return torch.empty(sizes, dtype=dtype)
    if not data.numel():
        raise ValueError("a weight was saved without its values")
    return data.view(dtype).as_strided(sizes, strides, meta["storage_offset"]["as_int"])


def _sanitized(value: Any, refused: list[str]) -> Any:
    """A copy of the parsed JSON for the CPU. What could run code is added to `refused`."""
    if isinstance(value, list):
        return [_sanitized(item, refused) for item in value]
    if not isinstance(value, dict):
        return value
    result = {}
    for key, item in value.items():
        if key in ("device", "as_device") and isinstance(item, dict) and "type" in item:
            item = {"type": "cpu", "index": None}
        elif key in ("in_spec", "out_spec") and isinstance(item, str):
            version, tree = json.loads(item)
            item = json.dumps([version, _plain_tree(tree)])
        elif key == "guards_code" and isinstance(item, list):
            item = []
        elif problem := _problem(key, item):
            refused.append(problem)
        result[key] = _sanitized(item, refused)
    return result


def _problem(key: str, item: Any) -> str | None:
    if key == "as_custom_obj":
        return "a custom object"
    if key and not key.isidentifier():  # tables of values are keyed by the values' names
        return None if _is_shape_expression(key) else f"the name {key}"
    if not isinstance(item, str):
        return None
    if key in ("target", "as_operator"):
        op = re.fullmatch(r"torch\.ops\.(\w+)\.(\w+)\.(?!__)\w+", item)
        allowed = _SCALAR_TARGETS.fullmatch(item) or (op and only_computes(op[1], op[2]))
        return None if allowed else f"the operator {item}"
    if key == "expr_str":
        return None if _is_shape_expression(item) else f"the expression {item}"
    if key in ("name", "as_name", "user_input_name") and item and not item.isidentifier():
        return f"the name {item}"
    return None


def _is_shape_expression(text: str) -> bool:
    def plain(node: ast.AST) -> bool:
        if isinstance(node, ast.Name):
            return bool(_SHAPE_FUNCTIONS.fullmatch(node.id))
        if isinstance(node, ast.Constant):  # sympy evaluates strings given to its functions
            return not isinstance(node.value, str | bytes) or bool(_SHAPE_TEXT.fullmatch(str(node.value)))
        return isinstance(node, (*_SHAPE_SYNTAX, ast.operator, ast.unaryop, ast.Compare, ast.cmpop))

    try:
        return (
            "#" not in text and text.isprintable() and all(map(plain, ast.walk(ast.parse(text, mode="eval"))))
        )
    except SyntaxError:
        return False


def _plain_tree(tree: dict[str, Any]) -> dict[str, Any]:
    """The structure with dicts for dataclasses and model outputs, whose classes may not be installed."""
    if tree["type"] is None:
        return {"type": None, "context": None, "children_spec": []}
    children = [_plain_tree(child) for child in tree["children_spec"]]
    context = tree["context"]
    keys = json.loads(context) if isinstance(context, str) and context.startswith("[") else None
    if keys and isinstance(keys[0], list):  # a dataclass lists its fields, then those that were None
        keys = keys[0]
    if keys is not None and len(keys) == len(children) and all(isinstance(key, str | int) for key in keys):
        return {"type": "builtins.dict", "context": json.dumps(keys), "children_spec": children}
    kind = "builtins.list" if tree["type"] == "builtins.list" else "builtins.tuple"
    return {"type": kind, "context": "null", "children_spec": children}
