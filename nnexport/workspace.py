"""The surroundings of a long run: a scratch folder, a number of threads, and silenced libraries."""

import errno
import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from nnexport.errors import InputError
from nnexport.garbage import few_full_collections
from nnexport.optional import tolerating
from nnexport.progress import Progress, announcing_to
from nnexport.runtimes.scratch import Scratch

# They tell of their own internals, which users can do nothing about.
_TALKATIVE = (
    "torch.onnx",
    "torch.export",
    "torch.fx",
    "torch._export",
    "torch._subclasses",
    "onnxscript",
    "onnx_ir",
)


@contextmanager
def ordinary_torch() -> Iterator[None]:
    """Leave the caller's `inference_mode`, `no_grad`, `autocast` and `set_float32_matmul_precision`.

    The search needs gradients, and the reference is the model in float32.
    """
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        ExitStack() as stack,
    ):
        for kernels in (getattr(torch.backends.mkldnn, kind) for kind in ("matmul", "conv", "rnn")):
            stack.callback(setattr, kernels, "fp32_precision", kernels.fp32_precision)
            kernels.fp32_precision = "ieee"
        yield


@contextmanager
def workspace(threads: int, progress: Progress | None = None) -> Iterator[Scratch]:
    """Everything is as it was afterwards, torch's random state included."""
    with ExitStack() as stack:
        stack.enter_context(announcing_to(progress))
        stack.enter_context(tolerating())
        stack.enter_context(few_full_collections())
        stack.enter_context(ordinary_torch())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        for logger in map(logging.getLogger, _TALKATIVE):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        folder = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="nnexport-", ignore_cleanup_errors=True)
        )
        try:
            yield Scratch(Path(folder), threads)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise InputError(
                f"There is no room for temporary files in {tempfile.gettempdir()}. "
                "Free some space, or set TMPDIR."
            ) from error
