"""What today's tools make of a workload. `tools.bench` runs each recipe as a process of its own:

python -m tools.peers WORKLOAD RECIPE --given given.npz --stock stock.onnx -o model.onnx
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nnexport.runtimes import openvino
from tools.workloads import WORKLOADS, Batch, Workload, batches

STOCK, OPENVINO_NNCF = "stock", "openvino-nncf"


class Job(NamedTuple):
    workload: Workload
    given: Batch
    stock: Path  # the fp32 export, which every quantizer starts from
    out: Path
    scratch: Path


def recipes(workload: Workload) -> dict[str, Callable[[Job], None]]:
    """`7bit` is ONNX Runtime's reduce_range; `fused` runs its Transformer optimizer first."""
    if workload.convolutional:
        static = partial(_ort_static, per_channel=True, unsigned=True)
        ort = {
            "ort-default": partial(_ort_static),
            "ort-static": static,
            "ort-static-7bit": partial(static, reduce_range=True),
        }
    else:
        dynamic = partial(_ort_dynamic, per_channel=True)
        ort = {
            "ort-default": partial(_ort_dynamic),
            "ort-dynamic": dynamic,
            "ort-dynamic-7bit": partial(dynamic, reduce_range=True),
            "ort-fused": partial(dynamic, fuse=True),
            "ort-fused-7bit": partial(dynamic, fuse=True, reduce_range=True),
        }
    unpadded = {CTranslate2.name: CTranslate2.convert} if workload.served else {}
    return {STOCK: _export, **ort, "nncf": _nncf, OPENVINO_NNCF: _nncf_for_openvino, **unpadded}


class InOpenVino(NamedTuple):
    """Another recipe's file, compiled by OpenVINO with its defaults but for these two settings."""

    recipe: str
    fp32: bool  # between the int8 layers, in place of bf16
    fixed: bool  # compiled for the shapes of each call

    def open(self, file: Path, threads: int) -> Callable[[Batch], Batch]:
        options = {"INFERENCE_NUM_THREADS": threads} | (
            {"INFERENCE_PRECISION_HINT": "f32"} if self.fp32 else {}
        )
        requests: dict[tuple, Any] = {}

        def call(batch: Batch) -> Batch:
            shapes = {name: x.shape for name, x in batch.items() if self.fixed}
            if (key := tuple(shapes.values())) not in requests:
                model = openvino.core().read_model(file)
                model.reshape(shapes)
                requests[key] = openvino.core().compile_model(model, "CPU", options).create_infer_request()
            return {"first": requests[key].infer(batch, share_inputs=True)[0]}

        return call


def in_openvino(workload: Workload) -> dict[str, InOpenVino]:
    """Padded batches differ in length, so nobody would compile for one of them."""
    dynamic = {
        "openvino": InOpenVino(STOCK, False, False),
        OPENVINO_NNCF: InOpenVino(OPENVINO_NNCF, False, False),
        f"{OPENVINO_NNCF}-fp32": InOpenVino(OPENVINO_NNCF, True, False),
    }
    fixed = {f"{name}-fixed": how._replace(fixed=True) for name, how in dynamic.items()}
    return dynamic if workload.served else dynamic | fixed


class CTranslate2:
    """Its int8 encoder, which reads lists of real tokens. DistilBERT's classifier runs in torch behind it."""

    name = "ctranslate2"

    def __init__(self, workload: Workload, folder: Path, threads: int) -> None:
        import ctranslate2

        self.encoder = ctranslate2.Encoder(str(folder), compute_type="int8", intra_threads=threads)
        self.model = workload.model()

    @staticmethod
    def convert(job: Job) -> None:
        from ctranslate2.converters import TransformersConverter

        TransformersConverter(job.workload.hub).convert(str(job.out.parent), quantization="int8", force=True)

    def __call__(self, batch: Batch) -> Batch:
        import torch

        rows = zip(batch["input_ids"], batch["attention_mask"], strict=True)
        hidden = self.encoder.forward_batch([ids[mask == 1].tolist() for ids, mask in rows]).last_hidden_state
        with torch.no_grad():
            first = torch.tensor(np.array(hidden)[:, 0])
            return {"logits": self.model.classifier(self.model.pre_classifier(first).relu()).numpy()}


def _export(job: Job) -> None:
    import torch

    example = {name: torch.tensor(x[:2]) for name, x in job.given.items()}
    axes = (0, 1) if job.workload.served else (0,)
    torch.onnx.export(
        job.workload.model(),
        f=job.out,
        kwargs=example,
        dynamic_shapes={name: dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for name in example},
        external_data=False,
    )


def _preprocessed(job: Job) -> Path:
    """As ONNX Runtime recommends. Its symbolic shape inference gives up on some graphs, and is optional."""
    from onnxruntime.quantization import quant_pre_process

    path = job.scratch / "preprocessed.onnx"
    try:
        quant_pre_process(job.stock, path)
    except Exception as error:
        print(f"Going on without symbolic shape inference: {error!r}")
        quant_pre_process(job.stock, path, skip_symbolic_shape=True)
    return path


def _ort_static(job: Job, unsigned: bool = False, **options: Any) -> None:
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

    samples = batches(job.given, 1)

    class Reader(CalibrationDataReader):
        def get_next(self) -> Batch | None:
            return next(samples, None)

    if unsigned:
        options["activation_type"] = QuantType.QUInt8
    quantize_static(_preprocessed(job), job.out, Reader(), **options)


def _ort_dynamic(job: Job, fuse: bool = False, **options: Any) -> None:
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    model = _fused(job) if fuse else onnx.load(_preprocessed(job))
    del model.graph.value_info[:]  # the quantizer transposes weights, then trips over their recorded shapes
    extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}  # for what follows ONNX Runtime's own operators
    quantize_dynamic(model, job.out, extra_options=extra, **options)


def _fused(job: Job) -> Any:
    from onnxruntime.transformers import optimizer
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(job.workload.hub)
    kind = config.model_type if config.model_type in optimizer.MODEL_TYPES else "bert"
    fused = optimizer.optimize_model(str(job.stock), kind, config.num_attention_heads, config.hidden_size)
    print("Fused:", {name: count for name, count in fused.get_fused_operator_statistics().items() if count})
    fused.topological_sort()
    return fused.model


def _nncf(job: Job) -> None:
    openvino.library()
    import nncf
    import onnx

    samples = list(batches(job.given, 1))
    # NNCF fails on a tied output head until pre-processing has folded its Transpose.
    source, kind = (
        (job.stock, None) if job.workload.convolutional else (_preprocessed(job), nncf.ModelType.TRANSFORMER)
    )
    quantized = nncf.quantize(
        onnx.load(source), nncf.Dataset(samples), subset_size=len(samples), model_type=kind
    )
    onnx.save(quantized, job.out)


def _nncf_for_openvino(job: Job) -> None:
    model = openvino.core().read_model(job.stock)  # before NNCF imports OpenVINO, which would report that
    import nncf

    samples = list(batches(job.given, 1))
    kind = None if job.workload.convolutional else nncf.ModelType.TRANSFORMER
    quantized = nncf.quantize(model, nncf.Dataset(samples), subset_size=len(samples), model_type=kind)
    openvino.library().save_model(quantized, job.out, compress_to_fp16=False)


def main() -> None:
    os.environ["NNCF_CI"] = "1"  # it then sends no usage data
    parser = argparse.ArgumentParser(description="Build one peer's file.")
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("recipe")
    parser.add_argument("--given", type=Path, required=True, help="the .npz from tools.workloads")
    parser.add_argument("--stock", type=Path, required=True, help="the fp32 export")
    parser.add_argument("-o", "--out", type=Path, required=True)
    options = parser.parse_args()
    workload = WORKLOADS[options.workload]
    with tempfile.TemporaryDirectory() as scratch:
        job = Job(workload, dict(np.load(options.given)), options.stock, options.out, Path(scratch))
        recipes(workload)[options.recipe](job)


if __name__ == "__main__":
    main()
