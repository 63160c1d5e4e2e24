"""Checks, then times, a model's dispatch and combine, beside torch.distributed's all-to-all and DeepEP."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import replace

from expertway.command import arguments, contenders, findings, plot
from expertway.command.bench_report import BenchReport, Result
from expertway.command.inventory import describe_hardware, gpu_sharers, gpu_topology, ranks_by_host, take_inventory
from expertway.command.models import find_models
from expertway.command.outcome import Exit, UsageError, printable, publish
from expertway.command.probes import Attempt, wirings_in
from expertway.command.ranks import LOST_RANK_ADVICE, Ranks
from expertway.launch import RankError

DEFAULT_TOKENS = {"cuda": [1, 8, 32, 128, 1024, 4096], "cpu": [1, 8, 32, 128]}
RIVALS = ["all-to-all", "deep-ep"]
_WAITS_PER_CASE = 10  # A case makes hundreds of calls, and DeepEP compiles its kernels in the first.


def add_arguments(parser: ArgumentParser) -> None:
    defaults = "; ".join(f"{' '.join(map(str, tokens))} on {device}" for device, tokens in DEFAULT_TOKENS.items())
    arguments.add_workload_arguments(parser, tokens=defaults)
    arguments.add_rank_arguments(parser, timeout=60)
    parser.add_argument(
        "--sms", type=arguments.whole_number, help="SMs, or CPU threads, per rank; default: the library's"
    )
    parser.add_argument(
        "--against",
        nargs="*",
        type=arguments.word,
        choices=RIVALS,
        default=None,
        help="default: both, where they can run",
    )
    parser.add_argument("--plot", type=arguments.new_file, metavar="FILE", help="draw into a .png, .svg or .pdf file")
    arguments.add_output_arguments(parser)


class _Run:
    """Expertway goes first and DeepEP last, so that a rival's crash leaves the earlier results."""

    def __init__(self, ranks: Ranks, report: BenchReport, rivals: list[str]) -> None:
        self.ranks, self.report, self.rivals = ranks, report, rivals
        self.bar = ranks.progress(len(report.results) * (1 + len(rivals)))
        self.activity = "starting"

    def measure_all(self) -> None:
        self._survey()
        for result in self.report.results:
            attempts = self._measure(result, "expertway", contenders.time_expertway, self.ranks.timeout)
            self.report.wiring = wirings_in(attempts) or self.report.wiring
            if not result.times:
                return
            result.case = replace(result.case, sms=self.report.wiring[0]["sms"])
        shared_gpus = bool(gpu_sharers(self.report.ranks))
        if "all-to-all" in self.rivals:
            obstacle = "NCCL needs a GPU for each rank" if shared_gpus else ""
            self._measure_rival("All-to-all", "all_to_all", contenders.time_all_to_all, obstacle, shared_gpus)
        if "deep-ep" in self.rivals:
            self._measure_rival("DeepEP", "deep_ep", contenders.time_deep_ep, self._find_deep_ep(), shared_gpus)

    def _survey(self) -> None:
        self.report.ranks = self.ranks.run(take_inventory)
        firsts = {host: ranks[0] for host, ranks in ranks_by_host(self.report.ranks).items()}
        matrices = self.ranks.run(gpu_topology, list(firsts.values()))
        self.report.gpu_topology = {host: matrix for host, rank in firsts.items() if (matrix := matrices[rank])}

    def _find_deep_ep(self) -> str:
        """Returns what keeps it out, if anything."""
        if self.ranks.device_type == "cpu":
            return "it needs GPUs"
        self.activity = "importing DeepEP"
        answers = self.ranks.run(contenders.find_deep_ep, self.report.results[0].case.mode)
        self.report.deep_ep = next((each for each in answers if "unavailable" in each), answers[0])
        return self.report.deep_ep.get("unavailable", "")

    def _measure_rival(
        self, title: str, library: str, step: Callable[..., Attempt], obstacle: str, shared_gpus: bool
    ) -> None:
        for result in self.report.results:
            uneven = f"the {result.case.experts} experts of {result.model.name} do not divide among the ranks"
            if reason := obstacle or (uneven if result.case.experts % self.ranks.size else ""):
                if (note := f"{title} is left out: {reason}.") not in self.report.left_out:
                    self.report.left_out.append(note)
                self.bar.update()
            else:
                self._measure(result, library, step, shared_gpus)

    def _measure(self, result: Result, library: str, step: Callable[..., Attempt], setting: object) -> list[Attempt]:
        self.activity = f"{library}, {result.model.name}, {result.case.tokens} tokens"
        self.bar.set_description_str(printable(self.activity))
        attempts = self.ranks.run(step, result.case, setting, waits=_WAITS_PER_CASE)
        if failure := findings.first_failure(attempts):
            self.report.failures.append(f"{self.activity}: {failure['message']}\n{findings.advice_for(failure)}")
        else:
            result.record(library, attempts)
        self.bar.update()
        return attempts


def _draw(report: BenchReport, args: Namespace) -> None:
    if args.plot and (panels := report.panels()):
        try:
            plot.draw(describe_hardware(report.ranks), panels, report.caption()).savefig(args.plot)
        except OSError as error:
            raise UsageError(f"--plot {args.plot} cannot be written: {error.strerror}") from None


def run(args: Namespace) -> Exit:
    if args.plot:
        plot.require_plotting(args.plot)
    models = find_models(args.model)
    with Ranks(args) as ranks:
        results = [
            Result(model, arguments.case_for(args, model, ranks.size, tokens, args.sms or 0))
            for model in models
            for tokens in arguments.batch_sizes(args, DEFAULT_TOKENS[ranks.device_type])
        ]
        report = BenchReport(ranks.launcher, ranks.device_type, results)
        work = _Run(ranks, report, RIVALS if args.against is None else args.against)
        try:
            with work.bar:
                work.measure_all()
            code = Exit.FAILED if report.failures else Exit.OK
        except RankError as error:
            report.failures.append(f"{work.activity}: {error}\n{LOST_RANK_ADVICE}")
            code = Exit.RANK_LOST
            ranks.mention_loss(error)
        if ranks.reports:
            publish(args, report.as_json(), report.as_text())
            _draw(report, args)
    return code
