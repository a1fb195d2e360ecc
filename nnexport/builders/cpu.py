"""Build for ONNX Runtime on a CPU."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from nnexport.export.exporter import Exported
from nnexport.graph.outcome import Applied, Outcome, Refused
from nnexport.job import Job, Lowered
from nnexport.passes.half import halve
from nnexport.passes.quantize import quantize
from nnexport.report.folder import MODEL_FILE
from nnexport.runtimes.scratch import save
from nnexport.targets import cpu
from nnexport.targets.plan import Plan


def build(job: Job, folder: Path) -> Lowered:
    settings = job.settings
    if settings.precision == "fp16" and "quantize" not in settings.skip:
        halved = halve(job)
        save(halved.model, folder / MODEL_FILE)
        return halved.lowered
    using = set() if "fuse_kernels" in settings.skip else set(cpu.FUSIONS)
    backend = replace(cpu.BACKEND, lower=partial(cpu.lower, using=using))
    exported, plan, lowered = job.exported, Plan(), Lowered()
    if settings.precision == "int8" and "quantize" not in settings.skip:
        exported, plan, lowered = quantize(job, backend)
    lowered.passes += [outcome.record("fuse_kernels") for outcome in _keep_faster(job, exported, plan, using)]
    save(cpu.lower(exported, plan, using), folder / MODEL_FILE)
    return lowered


def _keep_faster(job: Job, exported: Exported, plan: Plan, using: set[str]) -> Iterator[Outcome]:
    """Take out of `using` each respelling that is clearly slower on this CPU."""
    for name, nodes in cpu.applicable(exported, plan).items():
        if name not in using:
            continue
        layers = list(dict.fromkeys(call.name for node in nodes for call in exported.owners_of(node)))
        if "tune_speed" not in job.settings.skip:
            job.progress(f"Timing {name}")
            models = (cpu.lower(exported, plan, chosen) for chosen in (using - {name}, using))
            if job.stopwatch().gain(*models) < 1:
                using.remove(name)
        yield Applied(layers, name) if name in using else Refused(layers, f"{name} is slower on this CPU")
