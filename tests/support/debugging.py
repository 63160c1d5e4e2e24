"""Exchanges in debug mode."""

from expertway.debug import Checked
from support.pool import new_exchange


def debug_exchange(rank, masked=tuple, **config):
    config = {"window_bytes": 4 << 20, **config}
    exchange = new_exchange(rank, **config)
    shadow = new_exchange(rank, **config | {"topk": None, "hidden": None, "count_traffic": False})
    exchange._native = Checked(exchange._native, shadow._native, rank.rank, rank.device, masked)
    return exchange
