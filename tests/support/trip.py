"""A description of one dispatch and combine, and the seeded data that every rank can derive from it."""

from dataclasses import dataclass, field

import torch

from support import block_formats, reference

LAYOUTS = ("grouped", "slabs", "compact")
SUMS = ("by_rank", "by_column", "at_home")
ROW_TYPES = (torch.bfloat16, torch.float16, torch.float32)
SCALE_FORMATS = ("float", "pow2", "ue8m0")
ROUTINGS = ("uniform", "skewed", "sparse", "repeated", "hot", "nowhere")


@dataclass(frozen=True)
class Trip:
    tokens: int | tuple[int, ...] = 16  # The same on every rank, or a number each.
    hidden: int = 256
    experts: int = 24
    topk: int = 4
    dtype: torch.dtype = torch.bfloat16
    id_type: torch.dtype = torch.int64
    routing: str | list = "uniform"  # One of ROUTINGS, or the ids that every rank sends.
    seed: int = 0
    routing_seed: int | None = None  # By default `seed`.
    any_bits: bool = False  # Rows of random bit patterns, including the largest and the subnormal.
    special_values: bool = False  # Rows also have NaN, infinities and runs of zeros.
    strided: bool = False  # No input is contiguous or aligned beyond its element.
    guarded: bool = True  # The caller supplies the outputs, between guard patterns.
    split: bool = False
    sms: int | None = None

    layout: str = "grouped"
    alignment: int = 1
    max_tokens: int | None = None  # None asks for exact sizes.
    capacity: int | None = None
    zero: str = "none"
    fp8: str | None = None  # A scale format.
    block_format: str | None = None  # One of `block_formats.GROUPS`, in place of `fp8`.
    global_scale: float | None = None
    tiled_scales: bool = False
    cast_by_caller: bool = False
    column_major_scales: bool = False
    foreign_weights: bool = False

    weights: str | None = "early"  # "early" (with dispatch), "late" (at combine), "unused" (sent, not applied).
    sum: str = "by_rank"
    fp8_combine: bool = False
    biases: int = 0
    values: str | None = None  # "owner" or, if compact, "added".
    extra: dict = field(default_factory=dict)  # More dispatch options.

    def batch_sizes(self, ranks):
        return [self.tokens] * ranks if isinstance(self.tokens, int) else list(self.tokens)

    def static_rows(self, ranks, local_experts):
        if self.max_tokens is None or self.capacity is not None:
            return self.capacity
        tokens = ranks * self.max_tokens
        if self.layout == "compact":
            return tokens
        worst = tokens if self.layout == "slabs" else tokens * self.topk + (self.alignment - 1) * local_experts
        return reference.round_up(worst, self.alignment)


def _choose(trip, ranks, total):
    if isinstance(trip.routing, list):
        return torch.tensor(trip.routing).repeat(ranks, 1)
    generator = torch.Generator().manual_seed(trip.seed if trip.routing_seed is None else trip.routing_seed)
    shape = (total, trip.topk)
    if trip.routing == "nowhere":
        return torch.full(shape, -1)
    if trip.routing == "hot":
        return torch.arange(trip.experts - trip.topk, trip.experts).repeat(total, 1)
    if trip.routing == "repeated":
        few = torch.randint(-1, trip.experts, (total, trip.topk // 2 + 1), generator=generator)
        return few.gather(1, torch.randint(few.shape[1], shape, generator=generator))
    scores = torch.randn(total, trip.experts, generator=generator)
    if trip.routing == "skewed":
        scores += 3 * torch.randn(trip.experts, generator=generator)
    ids = scores.topk(trip.topk).indices
    if trip.routing == "sparse":
        ids[torch.rand(shape, generator=generator) < torch.rand(total, 1, generator=generator) * 1.2] = -1
    return ids


class Data:
    """Every rank's inputs, end to end on the CPU."""

    def __init__(self, trip, ranks):
        self.trip = trip
        self.sizes = trip.batch_sizes(ranks)
        total = sum(self.sizes)
        self.ids = _choose(trip, ranks, total)
        self.owner = reference.owners(self.ids, trip.experts, ranks)
        self.generator = torch.Generator().manual_seed(trip.seed + 1_000_003)
        self.x = self._any_bits(total) if trip.any_bits else self._normal(total)
        if trip.special_values:
            self._add_special_values()
        # The weight of an unused column must not matter.
        self.weights = torch.randn(self.ids.shape, generator=self.generator).masked_fill(self.ids < 0, torch.nan)
        self.biases = [self._normal(total) for _ in range(trip.biases)]
        self.sent, self.scales = reference.cast_fp8(self.x, trip.fp8) if trip.fp8 else (self.x, None)
        if trip.block_format:
            self.sent, self.scales = block_formats.cast(self.x, trip.block_format, trip.global_scale)

    def _add_special_values(self):
        self.x[::2, 60:130] = 0
        self.x[1::4, -40:] = -0.0
        for value in (torch.nan, -torch.nan, torch.inf, -torch.inf):
            self.x[torch.rand(self.x.shape, generator=self.generator) < 1 / 500] = value

    def _normal(self, total):
        """Some rows are small enough to meet the floor of the FP8 scale, and FP16's subnormals."""
        exponents = 2 - 20 * torch.rand(total, 1, generator=self.generator) ** 4
        return (torch.randn(total, self.trip.hidden, generator=self.generator) * 2**exponents).to(self.trip.dtype)

    def _any_bits(self, total):
        shape = (total, self.trip.hidden * self.trip.dtype.itemsize)
        x = torch.randint(256, shape, generator=self.generator, dtype=torch.uint8).view(self.trip.dtype)
        return x.nan_to_num(-0.0).sort().values  # Sorted, so that a scale group holds similar sizes.

    def of(self, rank):
        """The slice of one rank's tokens."""
        return slice(sum(self.sizes[:rank]), sum(self.sizes[: rank + 1]))

    def result(self, token, column):
        """The stand-in expert. It tells apart experts, and the columns of a repeated id; if compact, only ranks."""
        if self.trip.layout == "compact":
            factor = 1 + self.owner[token, column] * 0.37
        else:
            factor = 1 + self.ids[token, column] % 31 * 0.11 - column % 5 * 0.7
        return (self.x[token].float() * factor[..., None]).to(self.trip.dtype)

    def value(self, rank, token, column):
        """What `rank` sends home for a choice. Small integers, whose sum is the same in any order."""
        return ((token * 7 + column * 3 + rank * 11 + self.trip.seed % 64) % 1000 + 1).float()
