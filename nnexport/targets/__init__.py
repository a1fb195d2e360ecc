"""The runtimes that a result is built for. Each is a `Target`, in a folder of its own."""

from nnexport.errors import InputError
from nnexport.results.records import Settings, TargetName
from nnexport.targets.cpu import Cpu
from nnexport.targets.cpu.decoder import CpuDecoder
from nnexport.targets.target import Target
from nnexport.targets.tensorrt import TensorRT
from nnexport.targets.torch_tensorrt import TorchTensorRT

_TARGETS: dict[TargetName, type[Target]] = {"cpu": Cpu, "tensorrt": TensorRT, "torch-tensorrt": TorchTensorRT}
_DECODERS: dict[TargetName, type[Target]] = {"cpu": CpuDecoder}


def target_for(settings: Settings) -> Target:
    if settings.generate and settings.target not in _DECODERS:
        raise InputError("--generate exports for ONNX Runtime on a CPU. Leave out --target.")
    return (_DECODERS if settings.generate else _TARGETS)[settings.target](settings)
