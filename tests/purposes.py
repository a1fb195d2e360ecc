"""Tasks and budgets for tests that write their outputs down by hand."""

from pathlib import Path

from nnexport.loading.raw.processors import Processors
from nnexport.results.records import Purpose
from nnexport.tasks import make_tasks
from nnexport.tensors import TensorSpec

NO_FILES = Processors(Path(__file__).with_name("no such folder"))


def task(name, axis=None, ending="other", dims=(), output="y"):
    purpose = Purpose(task=name, outputs=[output], reason="", axis=axis, ending=ending)
    return make_tasks([purpose], NO_FILES, [TensorSpec(output, dims, "float32")])[0]


def as_numbers(outputs):
    """The tasks of a budget."""
    return {name: task("features", output=name) for name in outputs}
