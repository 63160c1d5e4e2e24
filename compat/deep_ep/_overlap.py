"""The two sets of arguments with which a low-latency combine waits for a running kernel's rows."""

from torch import Tensor

from expertway import CombineOptions, InvalidArgumentError, Routing


def options(
    routing: Routing,
    src_signals: Tensor | None,
    src_signal_expect_value: int,
    comp_signal: Tensor | None,
    block_m: int,
    threshold: int,
    num_sms: int,
) -> CombineOptions:
    """`num_sms` belongs to the set of `comp_signal`. Callers of the other set do not know it."""
    if (src_signals is None) == (comp_signal is None):
        given = "neither" if src_signals is None else "both"
        raise InvalidArgumentError(f"overlap needs one of src_signals and comp_signal, but got {given}")
    if comp_signal is None:
        return {"signals": src_signals, "signal_value": src_signal_expect_value}
    if block_m < 1:
        raise InvalidArgumentError(f"block_m is {block_m}; expected at least 1")
    experts, blocks = routing.local_experts, -(-routing.rows // block_m)
    # It may be longer: callers allocate it before their kernel has chosen `block_m`.
    if comp_signal.numel() < experts * blocks or not comp_signal.is_contiguous():
        raise InvalidArgumentError(
            f"comp_signal has shape {list(comp_signal.shape)} and strides {list(comp_signal.stride())}; expected at "
            f"least {experts * blocks} contiguous counters: {blocks} for each of {experts} local experts"
        )
    signals = comp_signal.view(-1)[: experts * blocks].view(experts, blocks)
    return {"signals": signals, "signal_value": threshold, "signal_rows": block_m, "sms": num_sms}
