"""The runtimes that a result is built for. Each is a `Target`, in a folder of its own."""

from nnexport.report.records import Settings, TargetName
from nnexport.targets.cpu import Cpu
from nnexport.targets.target import Target
from nnexport.targets.tensorrt import TensorRT
from nnexport.targets.torch_tensorrt import TorchTensorRT

_TARGETS: dict[TargetName, type[Target]] = {"cpu": Cpu, "tensorrt": TensorRT, "torch-tensorrt": TorchTensorRT}


def target_for(settings: Settings) -> Target:
    return _TARGETS[settings.target](settings)
