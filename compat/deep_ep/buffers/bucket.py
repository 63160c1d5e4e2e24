"""DeepEP 2.5's `BucketBuffer` and `BucketSession`: collectives on tensors in a shared storage."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from deep_ep._arguments import Shapes, listed_shapes, listed_tensors
from deep_ep._domains import Domains, remember
from deep_ep._sizes import get_num_rdma_alignment
from deep_ep._staging import Staged, stage_bytes
from deep_ep.buffers.allocator import BufferAllocator, requested_storage
from deep_ep.buffers.base import BufferBase, Device, Part, Runtime
from deep_ep.utils.event import EventOverlap
from expertway import Collectives, InvalidArgumentError
from expertway.group import as_group
from expertway.transfers import Session
from expertway.transfers.peers import PeerOptions, Tensors

__all__ = ["BucketBuffer", "BucketSession"]

_OPERATIONS = ("all_gather", "reduce_scatter", "all_reduce")


class BucketEvent(EventOverlap):
    """Its first wait gives the call's results."""

    def __init__(self, started: EventOverlap, num_sms: int, results: Callable[[], Any]) -> None:
        super().__init__(started.event)
        self.num_sms = num_sms
        self.register_hook_after_wait(results)


class BucketSession:
    """Within it, collectives copy tensors from elsewhere into the storage, from its start, over any planned ones."""

    def __init__(self, buffer: "BucketBuffer") -> None:
        self.buffer = buffer
        self.num_allocated_bytes = 0

    def __enter__(self) -> Self:
        if self.buffer._session is not None:
            raise InvalidArgumentError("a session is open already, and they do not nest")
        self.buffer._session, self.num_allocated_bytes = self, 0
        return self

    def __exit__(self, *exception: object) -> None:
        self.buffer._session = None

    def allocate(
        self, shapes: Shapes, dtype: torch.dtype = torch.float32, group: Any = None
    ) -> Tensor | tuple[Tensor, ...]:
        """Tensors in the storage, which any of the buffer's groups can use."""
        listed, batched = listed_shapes(shapes)
        tensors = tuple(self._take(shape, dtype) for shape in listed)
        return tensors if batched else tensors[0]

    def _take(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if self.buffer._session is not self:
            raise InvalidArgumentError("the session is not open; use it in a `with` statement")
        space = Session(self.buffer._storage(), self.num_allocated_bytes, get_num_rdma_alignment())
        tensor = space.allocate(shape, dtype)
        self.num_allocated_bytes = space.offset
        return tensor


class BucketBuffer(BufferBase):
    """Collectives run on the communication stream. Their `num_sms` has no effect.

    The storage is shared with the first group. The calls of any other are copied through a small storage of its own.
    """

    def __init__(
        self,
        group: Any,
        allocation_plan_or_num_bytes: BufferAllocator | int,
        sl_idx: int | None = None,
        num_gpu_timeout_secs: float = 100,
        explicitly_destroy: bool = False,
        *,
        device: Device = None,
    ) -> None:
        super().__init__(explicitly_destroy)
        request = requested_storage("allocation_plan_or_num_bytes", allocation_plan_or_num_bytes)
        self.groups = list(group) if isinstance(group, (list, tuple)) else [group]
        if not self.groups:
            raise InvalidArgumentError(f"group is {group!r}; expected at least one group")
        self.num_bytes = request.num_bytes
        options: PeerOptions = {"device": device, "timeout": num_gpu_timeout_secs}
        first = Collectives(self.groups[0], request.plan, spare_bytes=request.spare_bytes, **options)
        self._collectives = [first]
        self._parts["storage"] = Part(first, f"a storage of {self.num_bytes} bytes")
        for index, other in enumerate(self.groups[1:], 1):
            size = stage_bytes(self.num_bytes, as_group(other).size)
            staging = Collectives(other, spare_bytes=size, **options)
            remember(other, Domains(staging.nodes, staging.rank))
            self._collectives.append(staging)
            self._parts[f"group {index}"] = Part(staging, f"staging of {size} bytes for group {index}")
        self.contexts: list[Runtime] | None = [Runtime(each) for each in self._collectives]
        self.storage: Tensor | None = first.storage
        self._session: BucketSession | None = None
        self._open(self.groups[0], self.contexts[0])

    def destroy(self) -> None:
        super().destroy()
        self.contexts = self.storage = None

    def get_context_idx(self, group: Any) -> int:
        if group is None and len(self.groups) == 1:
            return 0
        if group not in self.groups:
            raise InvalidArgumentError(f"group is {group!r}; expected one of the buffer's {len(self.groups)} groups")
        return self.groups.index(group)

    def get_theoretical_num_sms(self, op: str, group: Any = None) -> int:
        """The group's budget. An all-gather uses some too, but gives 0, the only number that DeepEP's takes."""
        if op not in _OPERATIONS:
            raise InvalidArgumentError(f"op is {op!r}; expected one of {_OPERATIONS}")
        sms: int = self._collectives[self.get_context_idx(group)].sms
        return 0 if op == "all_gather" else sms

    def session(self) -> BucketSession:
        return BucketSession(self)

    def barrier(
        self, wait_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True, group: Any = None
    ) -> None:
        """Later work on the current stream starts once every rank of the group has reached its barrier."""
        self._barrier(wait_comm_stream, with_cpu_sync, self.get_context_idx(group))

    def all_gather(
        self, srcs: Tensors, dsts: Tensors | None = None, group: Any = None, num_sms: int | None = None
    ) -> BucketEvent:
        """Without `dsts`, a source in the storage is already this rank's slice of its result."""
        native, calls = self._calls_of(group)
        sources = [self._flat(f"srcs[{index}]", each) for index, each in enumerate(listed_tensors("srcs", srcs))]
        outputs = [] if dsts is None else listed_tensors("dsts", dsts)
        if dsts is not None and len(outputs) != len(sources):
            raise InvalidArgumentError(f"dsts has {len(outputs)} tensors, but srcs has {len(sources)}")
        gathered, copies = [], []
        for index, source in enumerate(sources):
            output = self._output_for(index, source, outputs[index], native.size) if outputs else None
            if output is not None and self._holds(output):
                gathered.append(output)
                continue
            if output is not None:
                self._staging_for(f"dsts[{index}]")
            if self._holds(source):
                whole = self._around(f"srcs[{index}]", source, native)
            else:
                whole = self._staging_for(f"srcs[{index}]")._take((native.size * len(source),), source.dtype)
                sources[index] = whole[native.rank * len(source) :][: len(source)].copy_(source)
            gathered.append(whole)
            if output is not None:
                copies.append((output, whole))
        results = outputs if outputs and self._session is not None else gathered

        def finish() -> Tensor | list[Tensor]:
            with torch.inference_mode():  # The outputs may have been made in it, and the wait may be outside.
                for output, whole in copies:
                    output.copy_(whole)
            return results[0] if isinstance(srcs, Tensor) else results

        return BucketEvent(self._streams.start(partial(calls.all_gather, gathered), (sources,)), native.sms, finish)

    def reduce_scatter(
        self,
        srcs: Tensors,
        comm_precision: str = "fp32",
        scale: float = 1.0,
        group: Any = None,
        num_sms: int | None = None,
    ) -> BucketEvent:
        """The result is this rank's slice of each source. Values travel in their own type at either precision."""
        if comm_precision not in ("fp32", "bf16"):
            raise InvalidArgumentError(f"comm_precision is {comm_precision!r}; expected 'fp32' or 'bf16'")
        native, calls = self._calls_of(group)
        return self._reduce(calls.reduce_scatter, srcs, scale, native.sms, native.rank, native.size)

    def all_reduce(
        self, srcs: Tensors, scale: float = 1.0, group: Any = None, num_sms: int | None = None
    ) -> BucketEvent:
        native, calls = self._calls_of(group)
        return self._reduce(calls.all_reduce, srcs, scale, native.sms, 0, 1)

    def _reduce(
        self, call: Callable[..., None], srcs: Tensors, scale: float, sms: int, kept: int, slices: int
    ) -> BucketEvent:
        tensors, results = [], []
        for index, source in enumerate(listed_tensors("srcs", srcs)):
            name = f"srcs[{index}]"
            tensor = self._flat(name, source)
            if len(tensor) % slices:
                raise InvalidArgumentError(
                    f"{name} has {len(tensor)} elements, which do not divide among {slices} ranks"
                )
            if not self._holds(tensor):
                tensor = self._staging_for(name)._take(tensor.shape, tensor.dtype).copy_(tensor)
            tensors.append(tensor)
            results.append(tensor.view(slices, len(tensor) // slices)[kept])
        started = self._streams.start(partial(call, tensors, scale), ())
        return BucketEvent(started, sms, lambda: results[0] if isinstance(srcs, Tensor) else results)

    def _meeting_place(self, group_index: int) -> Collectives:
        if not 0 <= group_index < len(self.groups):
            raise InvalidArgumentError(f"context_idx is {group_index}; expected 0 to {len(self.groups) - 1}")
        return self._collectives[group_index]

    def _calls_of(self, group: Any) -> tuple[Collectives, Collectives | Staged]:
        index = self.get_context_idx(group)
        native = self._collectives[index]
        return native, Staged(native) if index else native

    def _storage(self) -> Tensor:
        if self.storage is None:
            raise InvalidArgumentError("the buffer is closed")
        return self.storage

    def _offset_of(self, tensor: Tensor) -> int:
        return tensor.data_ptr() - self._storage().data_ptr()

    def _holds(self, tensor: Tensor) -> bool:
        return not tensor.numel() or 0 <= self._offset_of(tensor) < self.num_bytes

    def _flat(self, name: str, tensor: Tensor, written: bool = False) -> Tensor:
        """A copy only if the tensor is strided, and is merely read."""
        if tensor.device != self._device:
            raise InvalidArgumentError(f"{name} is on {tensor.device}; expected {self._device}")
        if not tensor.is_contiguous() and (written or self._holds(tensor)):
            raise InvalidArgumentError(f"{name} has strides {list(tensor.stride())}; expected a contiguous tensor")
        return tensor.detach().contiguous().as_strided((tensor.numel(),), (1,))

    def _output_for(self, index: int, source: Tensor, output: Tensor, ranks: int) -> Tensor:
        """Flat, and of the source's type."""
        if output.nbytes != ranks * source.nbytes:
            raise InvalidArgumentError(
                f"dsts[{index}] has {output.nbytes} bytes; expected {source.nbytes} for each of {ranks} ranks"
            )
        return self._flat(f"dsts[{index}]", output, written=True).view(source.dtype)

    def _around(self, name: str, source: Tensor, native: Collectives) -> Tensor:
        """The tensor in the storage that has `source` as this rank's slice."""
        first = self._offset_of(source) - native.rank * source.nbytes if len(source) else 0
        end = first + native.size * source.nbytes
        if first < 0 or end > self.num_bytes:
            raise InvalidArgumentError(
                f"{name} as slice {native.rank} of {native.size} puts the result at bytes {first} to {end} of a "
                f"storage of {self.num_bytes}; pass this rank's slice of a tensor there, or give dsts"
            )
        return self._storage()[first:end].view(source.dtype)

    def _staging_for(self, name: str) -> BucketSession:
        if self._session is None:
            raise InvalidArgumentError(f"{name} is not in the buffer's storage; allocate it there, or open a session")
        return self._session
