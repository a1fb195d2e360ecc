"""The user's untouched model: the reference for every figure."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from nnexport.graph import structure
from nnexport.graph.layers import Call, LayerInfo
from nnexport.graph.size_caches import SizeCaches
from nnexport.loading.data.binding import Binding
from nnexport.loading.model import describe
from nnexport.loading.model.attributes import undone
from nnexport.tensors import Batch, is_ascending

Listener = Callable[[Call, Literal["in", "out"], list[torch.Tensor]], None]


@dataclass
class Original:
    module: nn.Module
    binding: Binding
    caches: SizeCaches | None = None  # the first capture finds them
    export_branch: bool = False  # what `torch.onnx.is_in_onnx_export()` says in a trace
    other_branch: str | None = None  # the line that asks that, if the branch behind it gives other outputs
    _read_only: set[tuple] = field(default_factory=set)  # the input shapes at which `forward` writes nothing

    def call(self, batch: Batch) -> Any:
        """What `forward` returns. Every call finds the model as it was given, with its caches unfilled."""
        shapes = tuple(x.shape for x in batch.values())
        if shapes in self._read_only:
            return self.run(batch)
        with undone(self.module) as before:
            result = before.detached(self.run(batch))
            if not before.changes():
                self._read_only.add(shapes)
        return result

    def run(self, batch: Batch) -> Any:
        """`call`, but what `forward` writes to the model stays. It gets copies of the inputs."""
        with inference():
            return self.binding.call(self.module, {name: torch.tensor(x) for name, x in batch.items()})

    def __call__(self, batch: Batch) -> Batch:
        result = self.call(batch)
        names = structure.output_names(result, batch)
        return {name: y.detach().numpy() for name, y in zip(names, structure.tensors(result), strict=True)}

    def attempt(self, batch: Batch) -> Batch | None:
        """The outputs for a shape that the model may not be meant for; None if it fails or gives NaN."""
        try:
            with _WholeBags() if any(map(is_ascending, batch.values())) else nullcontext():
                outputs = self(batch)
        except Exception:
            return None
        return None if any(y.dtype.kind == "f" and np.isnan(y).any() for y in outputs.values()) else outputs

    def module_names(self) -> list[str]:
        return [describe(module, path)[0] for path, module in self.module.named_modules()]

    @contextmanager
    def watched(self, listener: Listener) -> Iterator[dict[Call, LayerInfo]]:
        """Tell `listener` of the tensors that enter and leave each module during one run.

        Yields the calls, in the order in which they finish. Capture and drift measurement both count
        calls here, so they agree on which is which.
        """
        finished: dict[Call, LayerInfo] = {}
        running: list[Call] = []
        counts: Counter[str] = Counter()

        def enter(name: str, _module: nn.Module, args: tuple, kwargs: dict) -> None:
            if torch.compiler.is_dynamo_compiling():  # inside torch.cond, which allows no side effects
                return
            running.append(Call(name, counts[name]))
            counts[name] += 1
            listener(running[-1], "in", structure.tensors((args, kwargs)))

        def leave(kind: str, _module: nn.Module, _args: tuple, result: Any) -> None:
            if torch.compiler.is_dynamo_compiling():
                return
            call = running.pop()
            finished[call] = LayerInfo(kind, running[-1] if running else None)
            listener(call, "out", structure.tensors(result))

        with ExitStack() as hooks:
            for path, module in self.module.named_modules():
                if isinstance(module, torch.jit.ScriptModule):  # takes no hooks
                    continue
                name, kind = describe(module, path)
                hooks.enter_context(module.register_forward_pre_hook(partial(enter, name), with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(partial(leave, kind)))
            yield finished


class _WholeBags(TorchFunctionMode):
    """For inputs that we have resized. torch's kernels disagree about the ids past the last bag's end."""

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is F.embedding_bag and kwargs["include_last_offset"] and args[0].ndim == 1:
            end, weights = int(kwargs["offsets"][-1]), kwargs["per_sample_weights"]
            args, kwargs["per_sample_weights"] = (
                (args[0][:end], *args[1:]),
                weights if weights is None else weights[:end],
            )
        return func(*args, **kwargs)


@contextmanager
def inference() -> Iterator[None]:
    """No gradients, and no fused Transformer path: it skips submodules and zeroes padded positions."""
    fast = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast)
