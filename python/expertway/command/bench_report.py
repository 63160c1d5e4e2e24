"""What `bench` has measured, and its forms as JSON, as text and as a plot."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any

from expertway.benchmark import timing, workload
from expertway.benchmark.timing import median_of_slowest
from expertway.benchmark.workload import Case
from expertway.command import findings
from expertway.command.arguments import describe_case
from expertway.command.contenders import DeepEp
from expertway.command.inventory import Inventory, describe_hardware, describe_versions
from expertway.command.models import Model
from expertway.command.outcome import counted, paragraph, table
from expertway.command.plot import Panel
from expertway.command.probes import Attempt, Wiring, link_of

METHOD = (
    "A time is a dispatch plus a combine through each library's Python interface, without the experts: the slowest "
    f"rank, and the median of {timing.SAMPLES} samples of at least {timing.CALLS} calls. Each case is checked before "
    f"it is timed. Routing is uniform. Up to {workload.DECODE_TOKENS} tokens, sizes are static; above that, exact."
)
GRAPH_METHOD = (
    "Calls with static sizes are replayed from a CUDA graph. All-to-all cannot be, nor DeepEP's V1 normal kernels "
    "beyond 8 ranks, so their ratios are to the eager time."
)
_STEADY_FACTOR = 2
_TITLES = {"expertway": "Expertway", "all_to_all": "All-to-all", "deep_ep": "DeepEP"}


@dataclass
class Result:
    model: Model
    case: Case
    times: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By library: each median, and the slowest rank's samples behind it."""

    @property
    def unsteady(self) -> bool:
        samples = [times["samples"]["round_trip_us"] for times in self.times.values()]
        return any(max(each) > _STEADY_FACTOR * min(each) for each in samples)

    def record(self, library: str, attempts: list[Attempt]) -> None:
        by_rank = {name: [each["samples"][name] for each in attempts] for name in attempts[0]["samples"]}
        slowest = {name: list(map(max, zip(*samples, strict=True))) for name, samples in by_rank.items()}
        self.times[library] = {name: median_of_slowest(samples) for name, samples in by_rank.items()}
        self.times[library] |= {"graphed": attempts[0]["graphed"], "samples": slowest}
        if library != "expertway":
            ours = self.times["expertway"]["round_trip_us" if attempts[0]["graphed"] else "eager_round_trip_us"]
            self.times[library]["ratio"] = self.times[library]["round_trip_us"] / ours


@dataclass
class BenchReport:
    launcher: str
    device: str
    results: list[Result]
    ranks: list[Inventory] = field(default_factory=list)
    gpu_topology: dict[str, str] = field(default_factory=dict)
    wiring: list[Wiring] = field(default_factory=list)
    deep_ep: DeepEp | None = None
    left_out: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    @property
    def method(self) -> str:
        backend = f"All-to-all is torch.distributed's, on {'NCCL' if self.device == 'cuda' else 'gloo'}."
        parts = [METHOD, GRAPH_METHOD if self.device == "cuda" else "", backend]
        if self.deep_ep and "api" in self.deep_ep:
            parts.append(f"DeepEP {self.deep_ep['version']} runs its {self.deep_ep['api']} kernels, untuned.")
        return " ".join(filter(None, parts))

    def caveats(self) -> Iterator[str]:
        """Whatever makes these times unlike those of a GPU for each rank on an RDMA network."""
        if self.device == "cpu":
            yield "Tensors are on the CPU, so these times say nothing about GPUs."
            if any("all_to_all" in each.times for each in self.results):
                yield "gloo goes through sockets even within a host, which costs it most in small batches."
        yield from (each.detail for each in findings.check_sharing(self.ranks))
        if self.wiring and self.wiring[0]["transport"]:
            transport = findings.check_transport(self.ranks, self.wiring, in_use=True)
            yield from (each.detail for each in transport if each.status != "ok")
            if len(set(self.wiring[0]["nodes"])) > len({each["host"] for each in self.ranks}):
                yield "Several nodes are on one host. Only Expertway treats them as apart."
        if unsteady := sum(each.unsteady for each in self.results):
            yield f"In {counted(unsteady, 'case')}, samples differ by over {_STEADY_FACTOR} times. Is the machine busy?"
        if any(each["debug"] for each in self.wiring):
            yield "Debug mode is on, which makes Expertway several times slower."
        yield from dict.fromkeys(sentence for each in self.ranks for sentence in each["mistyped"])

    def as_json(self) -> dict[str, Any]:
        results = [
            {
                "model": each.model._asdict(),
                "tokens": each.case.tokens,
                "layout": each.case.mode,
                "dtype": "fp8" if each.case.fp8 else "bf16",
                **each.times,
            }
            for each in self.results
            if each.times
        ]
        now = datetime.now(timezone.utc).isoformat(timespec="seconds")
        return {"date": now, "method": self.method, "caveats": list(self.caveats()), **vars(self), "results": results}

    def _by_model(self) -> dict[Model, list[Result]]:
        models = defaultdict(list)
        for each in self.results:
            if each.times:
                models[each.model].append(each)
        return models

    def _set_up(self) -> str:
        wiring = self.wiring[0]
        budget = counted(wiring["sms"], "SM" if self.device == "cuda" else "thread")
        link = f" over {link_of(wiring)} in {wiring['mode']} mode" if wiring["transport"] else ""
        return f"{counted(len(set(wiring['nodes'])), 'node')}{link}, {budget} per rank."

    def _table(self, results: list[Result]) -> str:
        columns = {"Dispatch": ("expertway", "dispatch_us"), "Round trip": ("expertway", "round_trip_us")}
        if self.device == "cuda":
            columns["Eager"] = ("expertway", "eager_round_trip_us")
        headings, keys = list(columns), list(columns.values())
        for library in ("all_to_all", "deep_ep"):
            if any(library in each.times for each in results):
                headings += [_TITLES[library], "Ratio"]
                keys += [(library, "round_trip_us"), (library, "ratio")]

        def cell(result: Result, library: str, name: str) -> str:
            shape = "{:.2f}x" if name == "ratio" else "{:.1f}"
            return shape.format(result.times[library][name]) if library in result.times else "-"

        rows = [[each.case.tokens, *(cell(each, *key) for key in keys)] for each in results]
        return table(["Tokens", *headings], rows, left=0)

    def as_text(self) -> str:
        parts = []
        if self.wiring:
            parts.append(f"{describe_hardware(self.ranks)}; {self._set_up()}\n{describe_versions(self.ranks[0])}")
        for model, results in self._by_model().items():
            parts += [describe_case(model.name, results[0].case), self._table(results)]
        if self._by_model():
            parts.append(paragraph(f"Microseconds. A ratio above 1 means that Expertway is faster. {self.method}"))
        notes = [paragraph(each, "Note: ") for each in [*self.caveats(), *self.left_out]]
        return "\n\n".join([*parts, "\n".join(notes), *(paragraph(each, "FAILED: ") for each in self.failures)]).strip()

    def panels(self) -> list[Panel]:
        panels = []
        for model, results in self._by_model().items():
            lines: dict[str, dict[int, float]] = defaultdict(dict)
            for each in results:
                for library, times in each.times.items():
                    lines[_TITLES[library]][each.case.tokens] = times["round_trip_us"]
                    if library == "expertway" and self.device == "cuda":
                        lines["Expertway, eager"][each.case.tokens] = times["eager_round_trip_us"]
            case = results[0].case
            shape = f"hidden {case.hidden}, top-{case.topk} of {case.experts}, {case.mode}, "
            panels.append(Panel(model.name, shape + ("FP8" if case.fp8 else "BF16"), lines))
        return panels

    def caption(self) -> list[str]:
        return [" ".join([self._set_up(), *self.caveats()]), self.method, describe_versions(self.ranks[0])]
