"""Checks the installation, the devices and the links between ranks, and says what to do about any problem."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict, dataclass, field
from typing import Any

from expertway.command import arguments, findings, probes
from expertway.command.findings import Finding
from expertway.command.inventory import Inventory, gpu_sharers, take_inventory
from expertway.command.outcome import Exit, counted, paragraph, publish, table
from expertway.command.pairs import Pair, check_pairs, describe_pairs, summarise_pair
from expertway.command.probes import Failure, Settings, Wiring
from expertway.command.ranks import LOST_RANK_ADVICE, Ranks
from expertway.launch import RankError

_LABELS = {"ok": "ok", "warning": "WARN", "failed": "FAIL"}
_MOST_PAIR_SMS = 32


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_rank_arguments(parser, timeout=30)
    parser.add_argument("--quick", action="store_true", help="leave out the pairs' latency and bandwidth")
    arguments.add_output_arguments(parser)


@dataclass
class Examination:
    """Filled in step by step, so that a lost rank leaves what was found before."""

    checks: list[Finding] = field(default_factory=list)
    ranks: list[Inventory] = field(default_factory=list)
    wiring: list[Wiring] = field(default_factory=list)
    providers: dict[str, str] = field(default_factory=dict)
    nics: list[dict[str, Any]] = field(default_factory=list)
    """Each rank's transport, or what it would be across nodes."""
    pairs: list[Pair] = field(default_factory=list)


def _pair_sms(found: Examination) -> int:
    """A pair's exchange knows nothing of the other ranks that share its GPU or its cores."""
    if found.wiring:
        return found.wiring[0]["sms"]
    sharers = max(map(len, gpu_sharers(found.ranks)), default=1)
    return min(_MOST_PAIR_SMS, *(max(1, each["gpu"]["sms"] // sharers) if each["gpu"] else 1 for each in found.ranks))


def _examine(ranks: Ranks, args: Namespace, found: Examination) -> None:
    rounds = [] if args.quick else probes.rounds_of_pairs(ranks.size)
    settings = Settings(ranks.timeout)
    with ranks.progress(3 + len(rounds)) as bar:
        found.ranks = ranks.run(take_inventory)
        found.checks += findings.check_software(found.ranks)
        found.checks += findings.check_settings(found.ranks)
        found.checks += findings.check_devices(found.ranks, cpu_wanted=args.device == "cpu")
        found.checks += findings.check_sharing(found.ranks)
        bar.update()
        if len({(bool(each["gpu"]), each["versions"]["expertway"]) for each in found.ranks}) > 1:
            return  # Such ranks would not even agree on an error.

        bar.set_description_str("Round trips")
        attempts = ranks.run(probes.try_round_trips, settings)
        found.wiring = probes.wirings_in(attempts)
        found.checks += findings.check_mapping(found.ranks, attempts[0]["wiring"])
        found.checks += findings.check_round_trips(attempts)
        bar.update()

        # Pairs show where a fault lies, but a refused setting would only be refused again.
        failure = findings.first_failure(attempts)
        if failure is None or failure["kind"] not in ("InvalidArgumentError", "MismatchError"):
            bar.set_description_str("Pairs")
            for pairs in rounds:
                answers = ranks.run(probes.try_pairs, settings._replace(sms=_pair_sms(found)), pairs)
                found.pairs += [summarise_pair(pair, answers, ranks.device_type) for pair in pairs]
                bar.update()
            found.checks += check_pairs(found.pairs, failure)

        # Last, since this may load drivers that the job itself does not need.
        if ranks.size > 1 and all(each["built"]["network"] for each in found.ranks):
            bar.set_description_str("Providers")
            _examine_network(ranks, settings, found, failure)


def _examine_network(ranks: Ranks, settings: Settings, found: Examination, known: Failure | None) -> None:
    in_use = bool(found.wiring and found.wiring[0]["transport"])
    nodes = found.wiring[0]["nodes"] if in_use else list(range(ranks.size))
    tried = {
        name: [] if any(ranks.run(probes.lacks_device, name)) else ranks.run(probes.try_provider, settings, name, nodes)
        for name in probes.PROVIDERS
    }
    found.providers = {name: findings.provider_state(attempts) for name, attempts in tried.items()}
    found.checks += findings.check_providers(found.ranks, tried, known)
    wirings = found.wiring
    if not in_use:
        working = [name for name, state in found.providers.items() if state == "works"]
        wanted = found.ranks[0]["variables"].get("EXPERTWAY_PROVIDER", "").lower()
        chosen = [name for name in working if name in wanted] or working
        wirings = probes.wirings_in(tried[chosen[0]]) if chosen else []
    found.nics = [each["transport"] for each in wirings if each["transport"]]
    found.checks += findings.check_transport(found.ranks, wirings, in_use)


def _describe_ranks(found: Examination) -> str:
    headings, rows = ["Rank", "Host", "Device"], []
    for each in found.ranks:
        gpu = each["gpu"]
        device = f"GPU {gpu['index']}: {gpu['name']}, {gpu['memory_bytes'] >> 30} GiB" if gpu else "CPU"
        rows.append([each["rank"], each["host"], device])
    if found.nics:
        headings += ["NICs", "Why"]
        for row, transport in zip(rows, found.nics, strict=True):
            row += [",".join(transport["nics"]), transport["reason"]]
    return table(headings, rows, left=len(headings))


def _describe(found: Examination, device_type: str) -> str:
    lines = []
    for each in found.checks:
        label = f"{_LABELS[each.status]:<5} {each.check:<11} "
        lines.append(paragraph(each.detail, label))
        if each.advice:
            lines.append(paragraph(each.advice, "-> ".rjust(len(label) + 3)))
    parts = ["\n".join(lines)]
    if found.ranks:
        parts.append(_describe_ranks(found))
    if any(not pair["failure"] for pair in found.pairs):
        parts.append(describe_pairs(found.pairs, device_type))
    failed, warnings = (sum(each.status == status for each in found.checks) for status in ("failed", "warning"))
    verdict = f"{counted(failed, 'check')} failed" if failed else "No check failed"
    return "\n\n".join([*parts, f"{verdict}, with {counted(warnings, 'warning')}." if warnings else f"{verdict}."])


def run(args: Namespace) -> Exit:
    found = Examination()
    with Ranks(args) as ranks:
        try:
            _examine(ranks, args, found)
            code = Exit.FAILED if any(each.status == "failed" for each in found.checks) else Exit.OK
        except RankError as error:
            found.checks.append(Finding("ranks", "failed", str(error), LOST_RANK_ADVICE))
            code = Exit.RANK_LOST
            ranks.mention_loss(error)
        if ranks.reports:
            report = {**asdict(found), "checks": [each._asdict() for each in found.checks]}
            report = {"passed": code == Exit.OK, "launcher": ranks.launcher, "device": ranks.device_type, **report}
            publish(args, report, _describe(found, ranks.device_type))
    return code
