"""The user's untouched model: the reference for every figure."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any, Literal
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from nnexport import structure
from nnexport.graph.conditions import is_models
from nnexport.graph.habits import Habits
from nnexport.graph.layers import Call, LayerInfo
from nnexport.loading.data.binding import Binding
from nnexport.loading.model import describe
from nnexport.loading.model.attributes import undone
from nnexport.tensors import Batch, is_ascending

Listener = Callable[[Call, Literal["in", "out"], list[torch.Tensor]], None]


@dataclass
class Original:
    module: nn.Module
    binding: Binding
    habits: Habits | None = None  # the first capture finds them
    export_branch: bool = False  # what `torch.onnx.is_in_onnx_export()` says in a trace
    other_branch: str | None = None  # the line that asks that, if the branch behind it gives other outputs
    operation_counts: dict[tuple, int | None] = field(default_factory=dict)  # of one run, by input shapes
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
        return {name: y.detach().numpy() for name, y in zip(names, structure.outputs(result), strict=True)}

    def attempt(self, batch: Batch) -> Batch | None:
        """The outputs for a shape that the model may not be meant for; None if it fails or gives NaN."""
        try:
            with _WholeBags() if any(map(is_ascending, batch.values())) else nullcontext():
                outputs = self(batch)
        except Exception:
            return None
        return None if any(y.dtype.kind == "f" and np.isnan(y).any() for y in outputs.values()) else outputs

    def instructions(self, batch: Batch) -> Counter[tuple]:
        """How often a run executes each instruction of the model's Python code."""
        counts: Counter[tuple] = Counter()

        def count(frame: FrameType, event: str, _value: Any) -> Any:
            if event == "call" and not is_models(frame.f_globals.get("__name__", "")):
                return None
            frame.f_trace_opcodes = True
            counts[frame.f_code, frame.f_lasti] += event == "opcode"
            return count

        debugger = sys.gettrace()
        with undone(self.module), suppress(Exception):  # it may not be meant for this size
            sys._getframe().f_trace_opcodes = True  # Python 3.12 reports none unless some frame has asked
            sys.settrace(count)
            try:
                self.run(batch)
            finally:
                sys.settrace(debugger)
        return counts

    def share_memory(self, weights: Sequence[torch.Tensor], copies: Sequence[torch.Tensor]) -> None:
        """Let those of `weights` that are parameters move into their `copies`, so that none is held twice."""
        for weight, copy in zip(weights, copies, strict=True):
            for parameter in self.module.parameters():
                if parameter.is_set_to(weight) and copy.is_contiguous() and torch.equal(weight, copy):
                    parameter.data = copy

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
    """No gradients. torch.nn's Transformers answer as their fused path does, but run their submodules."""
    with torch.no_grad(), ExitStack() as stack:
        if torch.backends.mha.get_fastpath_enabled():
            torch.backends.mha.set_fastpath_enabled(False)
            stack.callback(torch.backends.mha.set_fastpath_enabled, True)
            stack.enter_context(mock.patch.object(nn.TransformerEncoder, "forward", _encode))
        yield


def _encode(
    self: nn.TransformerEncoder,
    src: torch.Tensor,
    mask: torch.Tensor | None = None,
    src_key_padding_mask: torch.Tensor | None = None,
    is_causal: bool | None = None,
    *,
    _usual: Callable[..., torch.Tensor] = nn.TransformerEncoder.forward,
) -> torch.Tensor:
    """The fused path drops the padding, if all rows have it at the end, and puts zeros in its place."""
    keys, can_drop = src_key_padding_mask, getattr(self, "use_nested_tensor", False)
    if not can_drop or keys is None or mask is not None or src.ndim != 3 or self.layers[0].training:
        return _usual(self, src, mask, keys, is_causal)
    padded = keys.bool()
    dropped = torch.arange(src.shape[1], device=src.device) >= (~padded).long().sum(1, keepdim=True)
    if not getattr(self, "mask_check", True):
        keys = dropped
    else:
        dropped = padded & ((dropped != padded).long().sum() == 0)
        keys = keys if keys.dtype == torch.bool else keys.masked_fill(dropped, -torch.inf)
    x = src.masked_fill(dropped[..., None], 0)
    for layer in self.layers:
        x = layer(x, src_mask=None, is_causal=is_causal is True, src_key_padding_mask=keys)
    x = x.masked_fill(dropped[..., None], 0)
    return x if self.norm is None else self.norm(x)
