"""The names that DeepEP 1.x kept here."""

from deep_ep._startup import check_nvlink_connections
from deep_ep.utils.event import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap", "check_nvlink_connections"]
