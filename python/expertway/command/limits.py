"""Refuses a shape beyond the library's limits before any rank starts, in the library's own words."""

from expertway import InvalidArgumentError, _native
from expertway.command.outcome import UsageError

_MOST_NATIVE = 2**31 - 1


def require_within_limits(ranks: int = 1, tokens: int = 0, hidden: int = 1, experts: int = 1, topk: int = 1) -> None:
    if (largest := max(ranks, tokens, hidden, experts, topk)) > _MOST_NATIVE:
        raise UsageError(f"{largest} is far beyond the library's limits")
    try:
        _native.expert_range(experts, 1, 0)
        _native.window_bytes_for(ranks, tokens, 2 * hidden, topk)
    except InvalidArgumentError as error:
        raise UsageError(f"{error}, which is the library's limit") from None
