"""Gives the memory per rank and the modelled time of a model on a cluster. Needs no hardware."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from typing import Any

from expertway import DEFAULT_WINDOW_BYTES
from expertway.benchmark import network_model
from expertway.benchmark.network_model import DIRECTIONS, Costs, Shape
from expertway.benchmark.workload import DECODE_CAPACITY, DECODE_TOKENS, Case
from expertway.command import arguments
from expertway.command.memory import MIB, memory_for
from expertway.command.models import find_models
from expertway.command.outcome import Exit, UsageError, counted, paragraph, publish, table

DEFAULT_TOKENS = [128, 4096]
MOST_WINDOW_MIB = 64 << 10
MEMORY_NOTE = (
    "Memory is per rank. The window and the network's buffers last as long as the exchange, which all layers can "
    f"share. A batch is what one dispatch and its combine return: up to {DECODE_TOKENS} tokens, the worst case for "
    f"static sizes of at least {DECODE_CAPACITY} tokens, and above that the average for exact sizes. The experts' "
    "weights and outputs are not included."
)
TIME_NOTE = (
    "Times are MODELLED, not measured; `expertway bench` measures. Within a node, the times measured for DeepSeek-V3's "
    "shape in the grouped layout are scaled by bytes. The network's latencies are guesses. "
    + " ".join(network_model.ASSUMPTIONS.split())
)
UNEVEN_NOTE = "No time is modelled where the experts do not divide evenly among the ranks."


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_workload_arguments(parser, tokens=" ".join(map(str, DEFAULT_TOKENS)))
    group = parser.add_argument_group("cluster")
    group.add_argument("--nodes", nargs="+", action=arguments.Numbers, default=[1, 2, 4, 8], help="default: 1 2 4 8")
    group.add_argument("--gpus-per-node", type=arguments.whole_number, default=8, help="default: 8")
    gbps = 8 * Costs.gigabytes_per_second
    group.add_argument(
        "--gbps", type=arguments.positive_number, default=gbps, help=f"of each GPU's NIC; default: {gbps:g}"
    )
    group.add_argument(
        "--mode", type=arguments.word, choices=["relay", "direct"], default="relay", help="default: relay"
    )
    window = DEFAULT_WINDOW_BYTES // MIB
    group.add_argument("--window-mib", type=arguments.whole_number, default=window, help=f"default: {window}")
    arguments.add_output_arguments(parser)


def _modelled(args: Namespace, case: Case, costs: Costs) -> dict[str, float] | None:
    if case.experts % case.ranks:
        return None
    relay = args.mode == "relay"
    shape = Shape(case.ranks, case.tokens, relay, args.gpus_per_node, case.hidden, case.experts, case.topk, case.fp8)
    shape = network_model.with_rounds_for_its_rows(shape)
    times = {
        f"{each}_us": network_model.modelled_us(shape, each, network_model.within_node_us(shape, each), costs)
        for each in DIRECTIONS
    }
    sent = sum(network_model.expected_traffic(shape, each).bytes for each in DIRECTIONS)
    return {**times, "round_trip_us": sum(times.values()), "network_bytes_sent": round(sent)}


def _estimate(args: Namespace, case: Case, costs: Costs) -> dict[str, Any]:
    memory = memory_for(case, args.gpus_per_node, args.mode == "relay", args.window_mib * MIB)
    return {
        "nodes": case.ranks // args.gpus_per_node,
        "ranks": case.ranks,
        "tokens": case.tokens,
        "dtype": "fp8" if case.fp8 else "bf16",
        "sizes": "static" if case.decode else "exact",
        "memory_bytes": {**memory._asdict(), "total": sum(memory)},
        "modelled": _modelled(args, case, costs),
    }


def _cells(row: dict[str, Any]) -> list[object]:
    memory, modelled = row["memory_bytes"], row["modelled"]
    network, batch = memory["network"] + memory["network_state"], memory["batch"] + memory["combined"]
    sizes = [f"{size / MIB:.0f}" for size in (memory["window"], network, batch, memory["total"])]
    times = [f"{modelled['network_bytes_sent'] / MIB:.1f}", f"{modelled['round_trip_us']:.0f}"] if modelled else "--"
    return [row["tokens"], row["nodes"], row["ranks"], *sizes, *times]


def run(args: Namespace) -> Exit:
    if args.window_mib > MOST_WINDOW_MIB:
        raise UsageError(f"--window-mib is {args.window_mib}; expected 1 to {MOST_WINDOW_MIB}")
    costs = Costs(gigabytes_per_second=args.gbps / 8)
    batches = arguments.batch_sizes(args, DEFAULT_TOKENS)
    headings = ["Tokens", "Nodes", "Ranks", "Window MiB", "Network MiB", "Batch MiB", "Total MiB", "Sent MiB"]
    text = [f"{counted(args.gpus_per_node, 'GPU')} per node, each with a NIC of {args.gbps:g} Gb/s; {args.mode} mode"]
    results: list[dict[str, Any]] = []
    for model in find_models(args.model):
        cases = [
            arguments.case_for(args, model, nodes * args.gpus_per_node, tokens)
            for tokens in batches
            for nodes in args.nodes
        ]
        rows = [{"model": model._asdict(), **_estimate(args, case, costs)} for case in cases]
        text.append(arguments.describe_case(model.name, cases[0]))
        text.append(table([*headings, "Modelled round trip us"], map(_cells, rows), left=0))
        results += rows
    notes = [MEMORY_NOTE, TIME_NOTE] + [UNEVEN_NOTE] * any(row["modelled"] is None for row in results)
    cluster = {"gpus_per_node": args.gpus_per_node, "gbps": args.gbps, "mode": args.mode}
    report = {"cluster": cluster, "layout": args.layout, "assumed": asdict(costs), "results": results, "notes": notes}
    publish(args, report, "\n\n".join([*text, *map(paragraph, notes)]))
    return Exit.OK
