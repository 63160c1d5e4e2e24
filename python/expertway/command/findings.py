"""Turns what the ranks saw into findings, each with what to do about it."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import combinations
from typing import Literal, NamedTuple, TypeVar

from expertway.command.inventory import Inventory, describe_hardware, describe_versions, gpu_sharers, ranks_by_host
from expertway.command.outcome import counted, named_ranks
from expertway.command.probes import Attempt, Failure, Wiring, link_of

Value = TypeVar("Value", bound=Hashable)

_LEAST_CAPABILITY = [8, 0]
_ADVICE = {
    "InvalidArgumentError": "Correct or unset the setting that the message names. docs/network.md lists them.",
    "MismatchError": "Give the named setting the same value on every rank.",
    "PeerTimeoutError": (
        "Check that the named rank is running and that no firewall is between the hosts. EXPERTWAY_NICS picks the "
        "interface, and --timeout allows more time."
    ),
    "WrongResultError": (
        "Do not use this set-up for real work. Run again with EXPERTWAY_DEBUG=1, which names the first bad row, and "
        "across nodes with EXPERTWAY_STAGED=1. Report both, with the output of --json."
    ),
}
_CROSSING_ADVICE = "Give GPUs that have no peer access different values of EXPERTWAY_NODE."
# The library's other errors share one type, so their words tell them apart.
_ADVICE_BY_WORDS = {
    "libfabric": "Install libfabric 1.11 or newer (libfabric1, or your vendor's), or set EXPERTWAY_LIBFABRIC to it.",
    "cannot map each other": _CROSSING_ADVICE,
    "are free": "Free that memory, or start fewer ranks.",
}
_GENERAL_ADVICE = "Remove the cause that the message names. docs/failures.md and docs/network.md have the details."


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    advice: str = ""


def _ranks_with(values: Iterable[tuple[int, Value]]) -> dict[Value, list[int]]:
    ranks = defaultdict(list)
    for rank, value in values:
        ranks[value].append(rank)
    return ranks


def advice_for(failure: Failure) -> str:
    by_words = (advice for words, advice in _ADVICE_BY_WORDS.items() if words in failure["message"])
    return _ADVICE.get(failure["kind"]) or next(by_words, _GENERAL_ADVICE)


def first_failure(attempts: Iterable[Attempt]) -> Failure | None:
    """The library's own error goes first: a rank that has left its group causes a plain one on the others."""
    failures = [each["failure"] for each in attempts if each["failure"]]
    return min(failures, key=lambda failure: failure["kind"] == "RuntimeError", default=None)


def check_software(inventories: Sequence[Inventory]) -> Iterator[Finding]:
    def summary(each: Inventory) -> str:
        parts = ", ".join(["cpu", *(name for name, built in each["built"].items() if built)])
        return f"expertway {each['versions']['expertway']} ({parts}) with torch {each['versions']['torch']}"

    kinds = _ranks_with((each["rank"], summary(each)) for each in inventories)
    if len(kinds) > 1:
        detail = "; ".join(f"{named_ranks(ranks)}: {kind}" for kind, ranks in kinds.items())
        yield Finding("software", "failed", detail, "Install the same build on every host.")
    else:
        yield Finding("software", "ok", describe_versions(inventories[0]))
    if not inventories[0]["built"]["network"]:
        advice = "To span nodes, install libfabric-dev and libhwloc-dev, then reinstall with EXPERTWAY_NETWORK=ON."
        yield Finding("software", "warning", "The network transport was not built.", advice)


def check_settings(inventories: Sequence[Inventory]) -> Iterator[Finding]:
    mistyped = _ranks_with((each["rank"], sentence) for each in inventories for sentence in each["mistyped"])
    for sentence, ranks in mistyped.items():
        yield Finding("settings", "failed", f"On {named_ranks(ranks)}: {sentence}", "Rename or unset it.")
    if not mistyped:
        yield Finding("settings", "ok", "No EXPERTWAY_* variable is mistyped.")


def check_devices(inventories: Sequence[Inventory], cpu_wanted: bool) -> Iterator[Finding]:
    def problem(each: Inventory) -> tuple[str, str] | None:
        if each["gpu"] and each["gpu"]["capability"] < _LEAST_CAPABILITY:
            detail = f"{each['gpu']['name']} has compute capability {'.'.join(map(str, each['gpu']['capability']))}."
            return detail, "Use a GPU of capability 8.0 or later, or --device cpu."
        if each["gpu"] or cpu_wanted:
            return None
        if each["visible_gpus"] and not each["built"]["cuda"]:
            advice = "Put nvcc (CUDA 12.5 or newer) on PATH, and reinstall with EXPERTWAY_CUDA=ON."
            return "There is a GPU, but the CUDA kernels were not built.", advice
        if each["versions"]["driver"] or any(other["gpu"] for other in inventories):
            advice = (
                "Check CUDA_VISIBLE_DEVICES, that the job or container was given GPUs, and that the driver is new "
                "enough for PyTorch's CUDA. To check the CPU path alone, give --device cpu."
            )
            if not each["versions"]["cuda"]:
                advice = "Install a build of PyTorch for CUDA."
            return "PyTorch can use no GPU, though there is an NVIDIA driver or other ranks have one.", advice
        return None

    problems = _ranks_with((each["rank"], found) for each in inventories if (found := problem(each)))
    for (detail, advice), ranks in problems.items():
        yield Finding("devices", "failed", f"On {named_ranks(ranks)}: {detail}", advice)
    if not problems:
        no_gpu = "" if inventories[0]["gpu"] else " Tensors are on the CPU."
        yield Finding("devices", "ok", f"{describe_hardware(inventories)}.{no_gpu}")


def check_sharing(inventories: Sequence[Inventory]) -> Iterator[Finding]:
    for ranks in gpu_sharers(inventories):
        host, gpu = inventories[ranks[0]]["host"], inventories[ranks[0]]["gpu"]
        assert gpu is not None
        shared = f"GPU {gpu['index']} of {host} is shared by {named_ranks(ranks)}"
        mps = {each["gpu"]["mps"] for each in inventories if each["gpu"] and each["rank"] in ranks}
        advice = (
            "Give each rank its own GPU, or run `nvidia-cuda-mps-control -d` before the ranks start (docs/building.md)."
        )
        if False in mps:
            yield Finding("sharing", "failed", f"{shared} without MPS, so they take turns at every wait.", advice)
        elif None in mps:
            yield Finding("sharing", "warning", f"{shared}, and the driver does not say whether MPS is on.", advice)
        elif any("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE" in inventories[rank]["variables"] for rank in ranks):
            detail = f"{shared} with thread shares, in which kernels that wait for each other can block."
            yield Finding("sharing", "failed", detail, "Unset CUDA_MPS_ACTIVE_THREAD_PERCENTAGE.")
        else:
            detail = f"{shared} under MPS, so times say little about links between GPUs."
            yield Finding("sharing", "warning", detail, "For real times, give each rank its own GPU.")
    for host, ranks in ranks_by_host(inventories).items():
        cores = {core for rank in ranks for core in inventories[rank]["cores"]}
        if len(cores) < len(ranks):
            detail = f"{host} gives {counted(len(cores), 'core')} to {len(ranks)} ranks, so they take turns."
            yield Finding("sharing", "warning", detail, "Give each rank a core, and one more across nodes.")


def check_mapping(inventories: Sequence[Inventory], wiring: Wiring | None) -> Iterator[Finding]:
    """Without an exchange, only the GPUs' own word on peer access is left."""
    if wiring:
        nodes = [named_ranks(ranks) for ranks in _ranks_with(enumerate(wiring["nodes"])).values()]
        if len(nodes) == 1:
            yield Finding("mapping", "ok", "One node: every rank has mapped every other's memory.")
        else:
            detail = f"Ranks have mapped each other's memory within {len(nodes)} nodes: {'; '.join(nodes)}."
            yield Finding("mapping", "ok", f"{detail} The network joins those, in {wiring['mode']} mode.")
        return
    apart = [
        f"{one['rank']} and {other['rank']}"
        for one, other in combinations(inventories, 2)
        if one["gpu"] and other["gpu"] and one["gpu"]["peer_access"].get(other["gpu"]["uuid"]) is False
    ]
    if apart:
        advice = f"`nvidia-smi topo -p2p r` shows why. {_CROSSING_ADVICE}"
        yield Finding("mapping", "failed", f"The GPUs of these ranks have no peer access: {'; '.join(apart)}.", advice)


def check_round_trips(attempts: Sequence[Attempt]) -> Iterator[Finding]:
    if failure := first_failure(attempts):
        check = "round trip" if attempts[0]["wiring"] else "exchange"
        yield Finding(check, "failed", failure["message"], advice_for(failure))
    else:
        yield Finding("round trip", "ok", "Every token came back right, with static sizes and with exact ones.")


def provider_state(attempts: Sequence[Attempt]) -> str:
    """Either "works", or the error, or "no device" for a provider that had none to try."""
    if not attempts:
        return "no device"
    failure = first_failure(attempts)
    return "works" if failure is None else failure["message"]


def check_providers(
    inventories: Sequence[Inventory], tried: dict[str, list[Attempt]], known: Failure | None
) -> Iterator[Finding]:
    """Only warnings: the round trip has tried what the ranks really need, and `known` is how that failed."""
    states = {name: provider_state(attempts) for name, attempts in tried.items()}
    plain = [f"{name}: {state}" for name, state in states.items() if state in ("works", "no device")]
    if plain:
        yield Finding("providers", "ok", "; ".join(plain) + ".")
    broken = defaultdict(list)
    for name, attempts in tried.items():
        if (failure := first_failure(attempts)) and failure != known:
            broken[failure["message"], advice_for(failure)].append(name)
    for (message, advice), names in broken.items():
        yield Finding("providers", "warning", f"{', '.join(names)}: {message}", advice)
    down = {
        f"{port} of {each['host']}": None
        for each in inventories
        for port, facts in each["rdma_ports"].items()
        if facts["state"] != "ACTIVE"
    }
    if down:
        advice = "If they are meant to be in use, check their cables and the subnet manager."
        yield Finding("providers", "warning", f"These RDMA ports are not active: {', '.join(down)}.", advice)


def check_transport(inventories: Sequence[Inventory], wirings: Sequence[Wiring], in_use: bool) -> Iterator[Finding]:
    """Says how bytes cross between nodes, or would."""
    transports = [each["transport"] for each in wirings if each["transport"]]
    if not transports:
        return
    provider, lead = link_of(wirings[0]), "Nodes use" if in_use else "Across nodes, ranks would use"
    over_tcp = provider == "tcp"
    has_rdma = any(each["rdma_ports"] for each in inventories)
    if over_tcp and (in_use or has_rdma):
        advice = (
            "This host has RDMA devices. Unset EXPERTWAY_PROVIDER, or set EXPERTWAY_LIBFABRIC to a libfabric with "
            "their provider (`fi_info -l`). A container needs /dev/infiniband, and RoCE an address on each NIC."
            if has_rdma
            else "For speed, use hosts with InfiniBand, RoCE, EFA or Slingshot, and give containers their devices."
        )
        yield Finding("network", "warning", f"{lead} tcp, which is not RDMA and is far slower.", advice)
    else:
        yield Finding("network", "ok", f"{lead} {provider}.")

    ordered = provider in ("tcp", "verbs")
    signal = "follows its write on an ordered connection" if ordered else "waits for its write's delivery"
    yield Finding("ordering", "ok", f"Each signal {signal}.")
    on_gpus = [(each["rank"], each["gpu"]) for each in inventories if each["gpu"]]
    paths = _ranks_with((rank, (transports[rank]["staged"], gpu["orders_writes_for"])) for rank, gpu in on_gpus)
    for (staged, scope), ranks in paths.items():
        said = f"The driver says that the GPU orders a NIC's writes for {scope}." if scope else ""
        if not staged:
            detail = f"The NIC writes straight into the GPU of {named_ranks(ranks)}, with a flush where one is needed."
            yield Finding("ordering", "ok", f"{detail} {said}".strip())
        else:
            detail = f"Writes reach the GPU of {named_ranks(ranks)} through pinned host memory, which costs a copy."
            advice = "Unset EXPERTWAY_STAGED, and load nvidia-peermem or use libfabric 1.20 or newer for dma-buf."
            status: Literal["ok", "warning"] = "ok" if over_tcp else "warning"
            yield Finding("ordering", status, f"{detail} {said}".strip(), "" if over_tcp else advice)
