"""The machine that the figures were measured on."""

import platform
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from nnexport.results.records import Machine

_PACKAGES = (
    "nnexport",
    "torch",
    "onnx",
    "onnxscript",
    "onnxruntime",
    "onnxruntime-gpu",
    "openvino",
    "numpy",
    "transformers",
    "tensorrt",
    "tensorrt-rtx",
    "torch-tensorrt",
)


def describe_machine() -> Machine:
    name, flags = _processor()
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    vnni, amx = "vnni" in flags, "amx_int8" in flags
    return Machine(cpu=name or platform.machine(), vnni=vnni, amx=amx, versions=versions)


@cache
def _processor() -> tuple[str, str]:
    """Its name and feature flags. py-cpuinfo takes over a second, so it serves only outside Linux."""
    table = Path("/proc/cpuinfo")
    if table.exists():
        rows = (line.partition(":") for line in table.read_text().splitlines())
        fields = {key.strip(): value.strip() for key, _, value in rows}
        return fields.get("model name", ""), fields.get("flags", "")
    import cpuinfo

    info = cpuinfo.get_cpu_info()
    return info.get("brand_raw", ""), " ".join(info.get("flags", []))
