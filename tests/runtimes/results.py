"""Small result folders, from ONNX text."""

import onnx
import onnx.parser

from nnexport.report.html import write_report
from nnexport.results.folder import MODEL_FILE
from tests.report.samples import make_report

DOUBLE = "(float[batch, 3] x) => (float[batch, 3] y) { y = Add(x, x) }"
LOOKUP = """(int64[batch, time] ids, float[batch, time] mask)
    => (float[batch, time] tokens, float[batch] total) {
    table = Constant<value = float[4] {10, 11, 12, 13}>()
    axes = Constant<value = int64[1] {1}>()
    found = Gather(table, ids)
    tokens = Mul(found, mask)
    total = ReduceSum<keepdims = 0>(tokens, axes)
}"""


def onnx_model(graph):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> graph {graph}')


def make_result(folder, graph=DOUBLE, **changes):
    folder.mkdir(exist_ok=True)
    onnx.save(onnx_model(graph), folder / MODEL_FILE)
    write_report(folder, make_report(**{"layers": [], "speed": None} | changes))
    return folder
