"""All that an entry of the cache depends on. No path and no date is among it."""

import hashlib
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import fx

from nnexport.cache import Cache, private_folder
from nnexport.graph.graph import Graph
from nnexport.loading.fingerprints import tensor_fingerprint
from nnexport.results.machine import describe_machine
from nnexport.results.records import Origin, Settings

# The first shape only the plan. The second hold paths, and what they do shows in the samples' hash.
_OF_THE_PLAN = {"max_drift", "max_kl", "kl_forced", "max_loss", "metric", "task", "keep_float", "min_runtime"}
_OF_THE_SAMPLES = {"preprocess", "columns", "label"}
_STEPS_OF_THE_PLAN = {"fit_budget", "tune_speed"}


def _own_source() -> str:
    """A checkout changes without a new version."""
    package, hashed = Path(__file__).parents[1], hashlib.sha256()
    for file in sorted(x for pattern in ("*.py", "*.json") for x in package.rglob(pattern)):
        hashed.update(file.relative_to(package).as_posix().encode() + file.read_bytes())
    return hashed.hexdigest()


_SOURCE = _own_source()  # as it was when it was imported


def cache_for(origin: Origin, settings: Settings, *, lasting: bool) -> Cache:
    """For these weights, samples and options. The CPU's kind and the threads change how sums round."""
    options = settings.model_dump(exclude=_OF_THE_PLAN | _OF_THE_SAMPLES)
    options["skip"] = sorted(set(settings.skip) - _STEPS_OF_THE_PLAN)
    software = _SOURCE, metadata.version("onnx-ir"), torch.backends.cpu.get_cpu_capability()
    parts = software, describe_machine(), origin.weights_sha256, origin.samples_sha256, options
    return Cache(private_folder() if lasting else None).at(parts)


def graph_identity(graph: Graph) -> list[Any]:
    """The captured graph, with the tensors that it holds beside the module's weights."""
    modules = [x for x in graph.module.modules() if isinstance(x, fx.GraphModule)]  # a branch is one too
    return [[x.code for x in modules], list(_tensors(graph)), graph.inputs, graph.outputs, graph.example]


def export_identity(model: ir.Model) -> list[Any]:
    """The analysis goes by the names of the values, which follow from more than the captured graph's code."""
    nodes = ir.traversal.RecursiveGraphIterator(model.graph)
    return [(node.op_type, [x and x.name for x in (*node.inputs, *node.outputs)]) for node in nodes]


def _tensors(graph: Graph) -> Iterator[Any]:
    """A view of a weight goes by that weight's name, since its values are in the weights' hash already."""
    module = graph.original.module
    weights = [*module.named_parameters(), *module.named_buffers()]
    names = {x.data_ptr(): (name, x.shape, x.stride()) for name, x in weights if x.layout == torch.strided}
    for name, x in graph.module.named_buffers(remove_duplicate=False):
        weight = names.get(x.data_ptr())
        is_weight = weight is not None and weight[1:] == (x.shape, x.stride())
        yield name, str(x.dtype), weight if is_weight else tensor_fingerprint(x)
