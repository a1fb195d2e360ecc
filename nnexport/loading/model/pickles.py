"""Read a pickle as plain data: tensors, containers, and a record of every other object.

`weights_only=True` with an allow-list does not go far enough. It lets the file call any allowed class
with arguments of the file's choosing, and it stops at the first foreign object, even one that lies beside
the weights. Here nothing that the file names is imported or called; `unpickle` builds the model later.
"""

import io
import pickle
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, ClassVar

import torch

from nnexport import torch_private
from nnexport.loading.devices import on_cpu
from nnexport.loading.messages import explained
from nnexport.loading.model.user_code import UserCode, find_attribute
from nnexport.paths import reading

COMPILED = "torch._dynamo.eval_frame.OptimizedModule"  # pickled as a call on the module it wraps
_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")  # opens files from before torch 1.6


class Pickled:
    """An object as the pickle describes it. Each class or function that the file names is a subclass."""

    module: ClassVar[str]
    name: ClassVar[str]
    args: tuple[Any, ...]
    entries: dict[Any, Any]  # of a dict subclass
    elements: list[Any]  # of a list subclass
    called = False  # the file calls the name, rather than making a blank instance
    is_tensor = False  # of a subclass that we cannot build
    state: Any = None

    def __new__(cls, *args: Any, **kwargs: Any) -> "Pickled":
        pickled = super().__new__(cls)
        pickled.args, pickled.entries, pickled.elements = args, {}, []
        return pickled

    def __init__(self, *args: Any) -> None:
        self.called = True

    def __call__(self, *args: Any) -> "Pickled":
        return type(self)(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def extend(self, elements: Iterable[Any]) -> None:
        self.elements.extend(elements)

    @classmethod
    def full_name(cls) -> str:
        return f"{cls.module}.{cls.name}"


def record_type(module: str, name: str) -> type[Pickled]:
    return type("Pickled", (Pickled,), {"module": module, "name": name})


def read_records(source: Path | bytes) -> Any:
    return _load(source, _RecordUnpickler)


def read_trusted(path: Path, code: UserCode | None) -> Any:
    """Ordinary unpickling, except that classes saved from `__main__` are found in the user's code."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            own = code and find_attribute(code.module, name)
            if own and module == "__main__":
                return own
            try:
                return super().find_class(module, name)
            except (ImportError, AttributeError):
                if own:
                    return own
                raise

    own = (
        f"import its classes in {code.location}"
        if code
        else "give the file that defines its classes with --code"
    )
    with explained(f"Cannot unpickle {path}", f"Install the packages that it needs, and {own}."), on_cpu():
        return _load(path, Unpickler)


def _load(source: Path | bytes, unpickler: type[pickle.Unpickler]) -> Any:
    """Into memory. Weights mapped from the file would change with it, when a trainer saves it again."""

    def load(file: IO[bytes], **options: Any) -> Any:
        return unpickler(file, **options).load()

    pickle_module = SimpleNamespace(__name__="pickle", Unpickler=unpickler, load=load)
    with reading(source) if isinstance(source, Path) else io.BytesIO(source) as file:
        head = file.read(32)
        if unpickler is _RecordUnpickler and head.startswith(b"PK") and _is_torchscript(file):
            return record_type("torch.jit", "load")()  # torch.load would call that, past the unpickler
        file.seek(0)
        if not head.startswith(b"PK") and _TORCH_MAGIC not in head:
            return load(file)  # written by pickle.dump
        with warnings.catch_warnings(action="ignore"):  # old files compare their classes' source text
            return torch.load(
                file,
                map_location="cpu",
                pickle_module=pickle_module,
                weights_only=False,  # the unpickler decides what the file can reach
                mmap=False,
            )


def _is_torchscript(file: IO[bytes]) -> bool:
    file.seek(0)
    return "constants.pkl" in torch_private.archive_reader(file).get_all_records()


class _RecordUnpickler(pickle.Unpickler):
    def __setattr__(self, name: str, value: Any) -> None:
        """Keep torch from checking the class sources in old files: that check can write a patch file."""

        def storages_only(key: Any) -> Any:
            return key[1] if key[0] in ("module", b"module") else value(key)

        super().__setattr__(name, storages_only if name == "persistent_load" else value)

    def find_class(self, module: str, name: str) -> Any:
        module = {"__builtin__": "builtins", "copy_reg": "copyreg"}.get(module, module)
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if (module, name) == ("torch.storage", "UntypedStorage"):
            return SimpleNamespace(dtype=torch.uint8)
        if reader := _READERS.get(f"{module}.{name}"):
            return lambda *args: reader(*args)  # a throwaway, since a pickle can set attributes on it
        return record_type(module, name)


def _tensor(storage: Any, offset: int, size: Any, stride: Any, *extras: Any) -> torch.Tensor:
    """A view of a storage, without its autograd hooks. Newer dtypes come as the third extra."""
    dtype = next((extra for extra in extras if isinstance(extra, torch.dtype)), None) or storage.dtype
    flags = extras[-1] if len(extras) > 2 and isinstance(extras[-1], dict) else {}
    whole = torch.empty(0, dtype=dtype).set_(torch_private.untyped_storage(storage))
    tensor = whole.as_strided(size, stride, offset)  # unlike set_, this checks the bounds
    tensor = tensor.conj() if flags.get("conj") else tensor
    return -tensor if flags.get("neg") else tensor


def _parameter(data: Any, requires_grad: bool, hooks: Any, attributes: Any = None) -> Any:
    if not isinstance(data, torch.Tensor):
        return data
    return _with_attributes(torch.nn.Parameter(data, requires_grad=False), attributes)


def _typed_tensor(rebuild: Callable[..., Any], kind: type[Pickled], args: Any, attributes: Any) -> Any:
    if kind.full_name() != "torch.Tensor":
        subclass = kind()
        subclass.is_tensor = True
        return subclass
    return _with_attributes(rebuild(*args), attributes)


def _with_attributes(tensor: Any, attributes: Any) -> Any:
    """Keep the plain marks that people put on tensors, such as `no_decay = True`."""
    if isinstance(tensor, torch.Tensor) and isinstance(attributes, dict):
        for key, value in attributes.items():
            if isinstance(value, int | float | str) and not hasattr(tensor, key):
                vars(tensor)[key] = value
    return tensor


_READERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda data, *_: data,
    "torch._utils._rebuild_meta_tensor_no_storage": lambda dtype, size, *_: torch.empty(
        size, dtype=dtype, device="meta"
    ),
    "torch._tensor._rebuild_from_type_v2": _typed_tensor,
    "torch.storage._load_from_bytes": lambda data: read_records(memoryview(data).tobytes()),
    "_codecs.encode": lambda text, _: text.encode("latin1"),  # how protocol 2 spells bytes
}
