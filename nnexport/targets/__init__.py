"""The runtimes that a result is built for. Each is a `Target`, in a folder of its own."""

from nnexport.errors import InputError
from nnexport.results.records import Settings, TargetName
from nnexport.targets.cpu import Cpu
from nnexport.targets.cpu.decoder import CpuDecoder
from nnexport.targets.openvino import OpenVino
from nnexport.targets.target import Target
from nnexport.targets.tensorrt import TensorRT
from nnexport.targets.torch_tensorrt import TorchTensorRT

_TARGETS: dict[TargetName, type[Target]] = {
    "cpu": Cpu,
    "openvino": OpenVino,
    "tensorrt": TensorRT,
    "torch-tensorrt": TorchTensorRT,
}
_DECODERS: dict[TargetName, type[Target]] = {"cpu": CpuDecoder}


def target_for(settings: Settings) -> Target:
    if settings.generate and settings.target not in _DECODERS:
        raise InputError("--generate exports for ONNX Runtime on a CPU. Leave out --target.")
    target = (_DECODERS if settings.generate else _TARGETS)[settings.target]
    if settings.precision not in target.precisions:
        others = " or ".join(name for name, x in _TARGETS.items() if settings.precision in x.precisions)
        raise InputError(f"--precision {settings.precision} needs --target {others}.")
    return target(settings)
