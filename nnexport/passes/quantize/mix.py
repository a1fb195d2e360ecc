"""Choose each site's precision: the fastest that this machine offers, given up only as the budget demands."""

from dataclasses import dataclass, field
from functools import partial

from nnexport.export.exporter import Exported, origin
from nnexport.graph.cost import flops
from nnexport.job import Job
from nnexport.passes.quantize import recurrent
from nnexport.passes.quantize.harm import Harms, predict_harms
from nnexport.passes.quantize.sites import Site
from nnexport.passes.quantize.speed import NOMINAL, time_linears
from nnexport.passes.search import Rung, fewest_steps, retreats
from nnexport.targets.backend import Backend
from nnexport.targets.plan import Choice, Grid, Kind, Plan

_SIZE_WORTH = 0.1  # storing every weight in int8 is worth this share of the float model's time
_NODE_BYTES = 200  # what the nodes that expand a weight add to the file
_ROWS_TO_FETCH = 4  # fetching a weight from memory takes about as long as using it for this many rows
_HARM_SAMPLES = 8
# A step is taken even within the budget if 1% more time spares this many percent of the budget.
_BARGAIN = 30

Kinds = dict[Site, Kind | None]  # None is float


@dataclass
class Mix:
    job: Job
    exported: Exported
    backend: Backend
    choices: dict[Site, dict[Kind, Choice]]
    grids: dict[str, Grid]
    # The kinds still in the running, each with its time as a share of float's.
    shares: dict[Site, dict[Kind, float]] = field(init=False)
    kinds: Kinds = field(default_factory=dict)
    reasons: dict[Site, str] = field(default_factory=dict)
    _harms: Harms | None = None

    def __post_init__(self) -> None:
        self.shares = {site: {kind: NOMINAL[kind] for kind in found} for site, found in self.choices.items()}
        self._judge = self.job.judge()
        self._stopwatch = self.job.stopwatch()
        self._flops = {node.name: flops(node) for node in self.job.graph.nodes()}

    def plan(self, kinds: Kinds | None = None) -> Plan:
        chosen = (self.kinds if kinds is None else kinds).items()
        return Plan({site.name: self.choices[site][kind] for site, kind in chosen if kind}, self.grids)

    def choose(self) -> None:
        skip = self.job.settings.skip
        timed = self.backend.timed and "tune_speed" not in skip
        if timed:
            self.job.progress("Timing the integer kernels")
            self._time_kernels()
        self._fit_budget()
        gave_way = any(self.gave_way(site) for site in self.kinds if site.op == "Conv")
        if timed and gave_way and not self._convolutions_pay(self.kinds):
            self._fit_budget()
        if timed and not self._arithmetic_pays():
            self._fit_budget()

    def _time_kernels(self) -> None:
        loops = [site for site in self.choices if site.recurrent]
        for site in loops:
            self.shares[site] = recurrent.fastest_kinds(self.choices[site], partial(self._gain_alone, site))
        linears = {s: found for s, found in self.choices.items() if s.op == "Linear" and not s.recurrent}
        rows = {site: self._rows(site) // len(site.nodes) or 1 for site in linears}
        self.shares.update(time_linears(linears, rows, self.backend, self.job.scratch))
        for site in (*linears, *loops):
            if list(self.shares[site]) == ["weight-only"]:
                self.reasons[site] = "integer arithmetic is no faster for a layer of this size on this CPU"
        for site, shares in self.shares.items():  # on a tiny weight, int8 would not even save space
            if list(shares) == ["weight-only"] and self._bytes_saved(site) <= 0:
                self.shares[site], self.reasons[site] = {}, "it is too small to gain from int8"
        self._convolutions_pay({site: self._fastest(site) for site in self.shares})

    def _gain_alone(self, site: Site, kind: Kind) -> float:
        plans = (Plan(), self.plan({site: kind}))
        return self._stopwatch.gain(*(self.backend.lower(self.job.exported, plan) for plan in plans))

    def _convolutions_pay(self, kinds: Kinds) -> bool:
        """Convolutions are timed together, since their cost depends on their neighbours' memory layout."""
        static = [site for site, kind in kinds.items() if site.op == "Conv" and kind == "static"]
        if not static:
            return True
        return self._pays(kinds, static, "integer convolutions made this model slower on this CPU")

    def _arithmetic_pays(self) -> bool:
        """Linear layers were timed alone; this makes sure of the whole."""
        integer = [site for site, kind in self.kinds.items() if kind not in (None, "weight-only")]
        if all(site.op == "Conv" for site in integer):
            return True
        return self._pays(self.kinds, integer, "integer arithmetic made this model slower on this CPU")

    def _pays(self, kinds: Kinds, sites: list[Site], reason: str) -> bool:
        """If the model is faster with `sites` in float, layers of their sort stop competing for speed."""
        mixes = (kinds | dict.fromkeys(sites), kinds)
        if self._stopwatch.gain(*(self.backend.lower(self.exported, self.plan(mix)) for mix in mixes)) >= 1:
            return True
        for site in self.shares:
            if any(site.op == other.op for other in sites):
                self.shares[site] = {"weight-only": 1.0} if self._bytes_saved(site) > 0 else {}
                self.reasons[site] = reason
        return False

    def _fit_budget(self) -> None:
        start = self.kinds = {site: self._fastest(site) for site in self.shares}
        if "fit_budget" in self.job.settings.skip or not any(start.values()):
            return
        self.job.progress("Searching for the fastest mix inside the budget")
        ladders = self._ladders()
        steps = retreats(ladders)
        whole = sum(ladder[0].cost for ladder in ladders.values())
        bargains = sum(step.bargain * whole >= _BARGAIN for step in steps) if self.backend.timed else 0

        def after(count: int) -> Kinds:
            return start | {step.site: step.kind for step in steps[: bargains + count]}

        if self._fits(after(0)):
            self.kinds = after(0)
        else:
            self.kinds = after(fewest_steps(len(steps) - bargains, lambda count: self._fits(after(count))))

    def gave_way(self, site: Site) -> bool:
        """Whether the budget made this site give up its fastest kind."""
        return self.kinds[site] != self._fastest(site)

    def _fits(self, kinds: Kinds) -> bool:
        return self._judge.fits(self.backend.lower(self.exported, self.plan(kinds)))

    def _fastest(self, site: Site) -> Kind | None:
        return min(self.shares[site], key=self.shares[site].__getitem__, default=None)

    def _ladders(self) -> dict[Site, list[Rung[Kind | None]]]:
        job = self.job
        if self._harms is None:
            running = {
                site: {kind: self.choices[site][kind] for kind in self.shares[site]} for site in self.shares
            }
            loops = {site: running.pop(site) for site in self.shares if site.recurrent}
            samples = job.split.search.first(_HARM_SAMPLES * job.split.search.batch_size)
            self._harms = predict_harms(
                job.graph, self.exported, running, self.grids, samples, job.scores, job.settings
            )
            for site, found in loops.items():
                for kind, choice in found.items():
                    self._harms[site, kind] = recurrent.harm(site, choice, job.settings.max_drift)
        time = {
            site: site.weight.size * (self._rows(site) + _ROWS_TO_FETCH) * bool(site.nodes)
            for site in self.shares
        }
        byte = _SIZE_WORTH * max(sum(time.values()), 1) / sum(3 * site.weight.size for site in self.shares)
        ladders: dict[Site, list[Rung[Kind | None]]] = {}
        for site, shares in self.shares.items():
            kinds = sorted(shares, key=shares.__getitem__)
            ladders[site] = [
                Rung(kind, shares[kind] * time[site], self._harms.get((site, kind), 0)) for kind in kinds
            ]
            ladders[site].append(Rung(None, time[site] + byte * max(self._bytes_saved(site), 0), 0.0))
        return ladders

    def _rows(self, site: Site) -> int:
        """How many times one sample uses each of the site's weights."""
        work = sum(self._flops.get(origin(node), 0) for node in site.nodes) * self.job.work_per_sample
        return max(1, round(work / (2 * site.weight.size)))

    @staticmethod
    def _bytes_saved(site: Site) -> int:
        return 3 * site.weight.size - 8 * len(site.weight) - _NODE_BYTES
