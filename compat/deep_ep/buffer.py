"""Where DeepEP 1.x kept `Buffer`."""

from deep_ep.buffers.legacy import Buffer

__all__ = ["Buffer"]
