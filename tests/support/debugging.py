"""Exchanges in debug mode."""

from support.pool import new_exchange


def debug_exchange(rank, **config):
    return new_exchange(rank, debug=True, **{"window_bytes": 4 << 20, **config})
