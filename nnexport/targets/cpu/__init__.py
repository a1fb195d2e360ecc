"""The default target: ONNX Runtime on a CPU."""

from collections.abc import Collection
from functools import partial
from pathlib import Path

import onnx_ir as ir

from nnexport.cache import Cache
from nnexport.export import standard
from nnexport.export.editing import DOMAIN, WEIGHTED, Editor, is_lookup, source
from nnexport.export.exporter import Exported
from nnexport.export.layer_map import attach_layer_map
from nnexport.export.portable import select_wide_extremes
from nnexport.export.sums import accurate_sums
from nnexport.graph.graph import Graph
from nnexport.graph.outcome import Applied, Outcome
from nnexport.loading.data.split import Split
from nnexport.optional import optional
from nnexport.precision.forms import STATIC
from nnexport.precision.plan import Kernels, Plan, Precisions
from nnexport.results.folder import MODEL_FILE
from nnexport.results.records import Pass
from nnexport.runtimes.checks import run_checked
from nnexport.runtimes.onnxruntime import VERSION, OrtRunner
from nnexport.runtimes.scratch import Scratch, Stopwatch, save
from nnexport.runtimes.versions import Version, parsed
from nnexport.targets.cpu import borders, fusions, layouts, linears
from nnexport.targets.cpu.convolutions import lower_convolutions
from nnexport.targets.cpu.padding import skip_padding
from nnexport.targets.cpu.rates import RATES
from nnexport.targets.cpu.recurrences import drop_zero_states, lower_recurrences
from nnexport.targets.cpu.size_work import store_size_work
from nnexport.targets.target import Built, Profile, Shipped, Target
from nnexport.tensors import Runner

ATTENTION = "attention as one node"
NORMS = "additions kept apart from LayerNorm"
STEM = "the stem on 2x2 blocks of pixels"
FUSIONS = (ATTENTION, NORMS, STEM)
_WITH_ATTENTION = (1, 24)  # the first with all the kernels of opset 23, which that node belongs to


class Cpu(Target):
    unsuited: tuple[str, ...] = ()  # rewrites that a target built on this one does without

    def check_available(self) -> None:
        """ONNX Runtime is always there."""

    def specialized(
        self, exported: Exported, split: Split, scratch: Scratch, cache: Cache
    ) -> tuple[Exported, list[Pass]]:
        passes: list[Pass] = []
        rewrites = (
            ("skip_padding", partial(skip_padding, confirmed=cache)),
            ("store_size_work", store_size_work),
        )
        for name, rewrite in rewrites:
            if name not in (*self.settings.skip, *self.unsuited) and self.settings.lowest_precision != "fp16":
                with optional(f"the pass {name}"):
                    exported, outcomes = rewrite(exported, split, scratch)
                    passes += [outcome.record(name) for outcome in outcomes]
        return exported, passes

    @property
    def kernels(self) -> Kernels:
        forms = tuple(form for form in linears.FORMS if linears.oldest_runtime(form) <= self._runtime)
        tests_rows = self._runtime >= linears.WITH_ROW_TESTS
        return Kernels(
            self._lower,
            forms,
            layouts.neighbours,
            signed=False,
            keeps_pixels=True,
            joins_addends=True,
            timed=True,
            tests_rows=tests_rows,
            rates=RATES,
        )

    def build(
        self, graph: Graph, chosen: Precisions, profile: Profile, stopwatch: Stopwatch, folder: Path
    ) -> Built:
        if chosen.fp16:
            model = _finished(Editor(chosen.fp16.model.clone()))
            save(self.checked(model, graph), folder / MODEL_FILE)
            return Built(chosen.layers)
        model, outcomes = self._fused(chosen)
        save(self.checked(model, graph), folder / MODEL_FILE)
        return Built(chosen.layers, [outcome.record("fuse_kernels") for outcome in outcomes])

    def open(self, shipped: Shipped, scratch: Scratch) -> Runner:
        provider = shipped.provider or "cpu"
        return partial(run_checked, OrtRunner(shipped.file, threads=scratch.threads, provider=provider))

    @property
    def _fusions(self) -> set[str]:
        too_new = {ATTENTION} if self._runtime < _WITH_ATTENTION else set()
        return set() if "fuse_kernels" in self.settings.skip else set(FUSIONS) - too_new

    @property
    def _runtime(self) -> Version:
        """The oldest ONNX Runtime that has to run the file."""
        return min(VERSION, parsed(self.settings.min_runtime)) if self.settings.min_runtime else VERSION

    def _lower(self, exported: Exported, plan: Plan) -> ir.Model:
        with optional("the fusion of kernels"):
            return lower(exported, plan, self._fusions)
        return lower(exported, plan, ())

    def _fused(self, chosen: Precisions) -> tuple[ir.Model, list[Outcome]]:
        """Fusions are not timed: they are exact, and on a busy machine timing drops some that gain 10%."""
        exported = chosen.exported
        with optional("the fusion of kernels"):
            outcomes: list[Outcome] = [
                Applied(list(dict.fromkeys(call.name for x in nodes for call in exported.owners_of(x))), name)
                for name, nodes in _nodes_to_fuse(exported.model.graph, chosen.plan).items()
                if nodes and name in self._fusions
            ]
            return lower(exported, chosen.plan, self._fusions), outcomes
        return lower(exported, chosen.plan, ()), []


def lower(exported: Exported, plan: Plan, using: Collection[str] = FUSIONS) -> ir.Model:
    """A runnable copy of the model, with the forms of `plan` and the fusions in `using`."""
    editor = Editor(exported.model.clone())
    moved = lower_convolutions(editor, plan, exported.encodings, fast_stem=STEM in using)
    borders.seal_borders(editor)
    for node in editor.each("Linear", domain=DOMAIN):
        if (weight := plan.weight_of(node)) and weight.form.integer:
            linears.lower_linear(editor, node, weight, moved, exported.taps)
    lower_recurrences(editor, plan)
    drop_zero_states(editor)
    _lower_lookups(editor, plan)
    for node in editor.each(*WEIGHTED):
        if (weight := plan.weight_of(node)) and not weight.form.integer:
            weight.expand_in(editor, node)
    if ATTENTION in using:
        fusions.fuse_attention(editor)
    standard.lower_remaining(editor)
    if NORMS in using:
        fusions.separate_norms(editor)
    attach_layer_map(exported, _finished(editor), moved)
    return editor.model


def _finished(editor: Editor) -> ir.Model:
    """The rewrites that come last, because they hide the plain operations that the others look for."""
    select_wide_extremes(editor)
    accurate_sums(editor.model)
    return editor.model


def _lower_lookups(editor: Editor, plan: Plan) -> None:
    for node in editor.each("Gather"):
        if is_lookup(node) and (table := plan.weights.get(str(source(node).name))):
            editor.replace(node.outputs[0], linears.look_up(editor, table, source(node, 1)))


def _nodes_to_fuse(graph: ir.Graph, plan: Plan) -> dict[str, list[ir.Node]]:
    return {
        ATTENTION: [node for node in graph if node.op_type == "Attention" and fusions.can_fuse(node)],
        NORMS: fusions.residual_norms(graph),
        STEM: [n for n in graph if plan.form_of(n) is STATIC and layouts.space_to_depth(n) is not None],
    }
