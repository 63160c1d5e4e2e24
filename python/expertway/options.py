"""The keyword arguments of dispatch and combine. None stands for the default everywhere."""

from collections.abc import Sequence
from typing import Literal, TypedDict

from torch import Tensor


class DispatchOptions(TypedDict, total=False):
    scales: Tensor | None
    """[tokens, any] of 4-byte elements with any strides, for rows that are already quantised."""
    quantize: Literal["fp8", "mxfp8", "nvfp4"] | None
    """Casts on the way, with a scale per 128, 32 or 16 channels."""
    scale_format: Literal["float", "pow2", "ue8m0"] | None
    """For "fp8". "nvfp4" takes "ue8m0", in place of E4M3 scales."""
    global_scale: Tensor | None
    """For "nvfp4" with E4M3 scales: one float32, which multiplies the rows before the cast. The default is 1."""
    tiled_scales: bool | None
    """In the tiles of 128 rows that Blackwell's block-scaled products take."""
    column_major_scales: bool | None
    """Row stride 1, and a column stride of the rows rounded up to 4."""
    zero: Literal["none", "gaps", "unused"] | None
    """Which empty rows to clear: those that pad an expert to the alignment, or all."""
    foreign_weights: bool | None
    """Compact layout: keep the weights of other ranks' columns instead of zeros."""
    out: Tensor | None
    """Receives the rows, and may be longer than needed."""
    out_scales: Tensor | None
    sms: int | None
    signals: Tensor | None
    """int32 [local experts]: each has grown by `SIGNAL_STEP` once that expert's outputs are complete."""

    # These decide the routing, so a replay takes them from its batch.
    layout: Literal["grouped", "slabs", "compact"] | None
    alignment: int | None
    exact: bool | None
    """Wait for the counts on the host. The default is to, unless `max_tokens` or `capacity` is known."""
    experts: int | None
    max_tokens: int | None
    capacity: int | None
    """Static rows (per expert, for slabs). The default is `out`'s, or else the worst case without repeated ids."""
    expert_load: Tensor | None
    """int32 [local experts], increased by the counts."""
    expert_map: Tensor | None
    """[logical experts, any]: each one's replicas among the `experts`, up to the first -1. `topk_ids` name its rows."""


class CombineOptions(TypedDict, total=False):
    weighted: bool | None
    """The default is true if there are weights and the layout is not compact."""
    topk_weights: Tensor | None
    """[tokens, topk]: weights given now, in place of the batch's."""
    sum: Literal["by_rank", "by_column", "at_home"] | None
    quantize: Literal["fp8"] | None
    """Casts what each rank sends home to E4M3, with a scale per 128 channels. The output keeps the rows' type."""
    bias: Tensor | Sequence[Tensor | None] | None
    """One or two [tokens, hidden] tensors that the sum starts from."""
    out: Tensor | None
    values: Tensor | None
    """Shaped like `Batch.weights`: a number per choice to take home, such as its weight's gradient."""
    out_values: Tensor | None
    """float32 [tokens, topk]: receives `values`. Give both or neither."""
    add_values: bool | None
    """Compact layout: add each column over the ranks, instead of taking its owner's."""
    signals: Tensor | None
    """int32 [local experts], or [local experts, blocks]: a row is read only once its counter has reached the value."""
    signal_value: int | None
    """The default is 1."""
    signal_rows: int | None
    """The rows of a block, counted from each expert's first. The default is one counter per expert."""
    sms: int | None


def word(option: object, default: str = "none") -> str:
    """A choice in its usual spelling. The extension checks that there is such a choice."""
    return default if option is None else str(option).strip().lower()
