"""What all buffers share: a communication stream, a barrier, and the lifetime of their native objects."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch

from deep_ep._domains import Domains, remember
from deep_ep._streams import Streams
from expertway import Collectives, Exchange
from expertway.transfers.peers import Peers

Device = torch.device | str | int | None


class Runtime:
    """Answers what callers ask of DeepEP's native buffer."""

    def __init__(self, native: Exchange | Peers[Any]) -> None:
        self._native = native

    def is_available(self) -> bool:
        return True

    def get_num_rdma_ranks(self) -> int:
        return max(self._native.nodes) + 1

    def get_rdma_rank(self) -> int:
        return self._native.nodes[self._native.rank]

    def get_local_device_id(self) -> int:
        """-1 on the CPU."""
        device = self._native.device
        return device.index if device.type == "cuda" else -1


class Part(NamedTuple):
    """A native object of the transfers, and the words for it in the memory report."""

    native: Peers[Any]
    memory: str


class BufferBase(ABC):
    allow_hybrid_mode = True

    def __init__(self, explicitly_destroy: bool = False) -> None:
        self.explicitly_destroy = explicitly_destroy
        self.runtime: Runtime | None = None
        self._parts: dict[str, Part] = {}

    def _open(self, group: Any, runtime: Runtime) -> None:
        native = runtime._native
        self.group, self.runtime = group, runtime
        self._device = native.device
        self._domains = remember(group, Domains(native.nodes, native.rank))
        self._streams = Streams(native.device)

    @property
    def main_context(self) -> Runtime | None:
        return self.runtime

    context = main_context

    def destroy(self) -> None:
        """Frees the memory once this device's work has run. It is optional, repeatable, and waits for no peer."""
        if self.runtime is not None:
            self._streams.synchronize()
            self._close()
            self.runtime = None

    def get_comm_stream(self) -> Any:
        """The stream of asynchronous calls."""
        return self._streams.comm

    def print_memory_usage(self) -> None:
        memory = "nothing" if self.runtime is None else " and ".join(self._memory())
        print(f"{type(self).__name__}: {memory} on {self._device}")

    def _memory(self) -> list[str]:
        return [part.memory for part in self._parts.values()]

    def _close(self) -> None:
        for part in self._parts.values():
            part.native.close()

    @abstractmethod
    def _meeting_place(self, group_index: int) -> Exchange | Collectives:
        """What the ranks of a group meet in."""

    def _barrier(self, wait_comm_stream: bool, with_cpu_sync: bool, group_index: int = 0) -> None:
        place = self._meeting_place(group_index)
        if with_cpu_sync:
            self._streams.synchronize()
        for part in self._parts.values():
            part.native.check()
        # One native object runs its own calls in order. Those of another need the stream to order them.
        if wait_comm_stream and self._parts:
            with self._streams.joined():
                place.barrier()
        else:
            place.barrier()
        if with_cpu_sync:
            place.synchronize()
