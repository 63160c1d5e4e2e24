"""The functions that frameworks import from here."""

from deep_ep._startup import check_nvlink_connections
from deep_ep.comm import get_logical_domain_size, get_physical_domain_size

__all__ = ["check_nvlink_connections", "get_logical_domain_size", "get_physical_domain_size"]
