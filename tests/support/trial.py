"""One rank's part in a `Trip`: its tensors and its calls.

The experts' output is worked out beforehand from the reference's row order. So calls follow each other with no wait,
and all checking comes last, when a failure cannot leave a peer waiting.
"""

from dataclasses import replace

import torch

from support import block_formats, reference
from support.checks import check_batch, check_combined
from support.memory import Guarded, scattered
from support.pool import shared_exchange
from support.trip import Data

SPARE_ROWS = 3


class Trial:
    def __init__(self, rank, trip):
        self.rank, self.trip = rank, trip
        bounds = reference.expert_bounds(trip.experts, rank.size)
        self.held = range(bounds[rank.rank], bounds[rank.rank + 1])
        self.inputs, self.outputs, self.guards = {}, {}, {}
        self.batch = self.out = None
        self.absent = set()  # Ranks whose tokens do not come.
        self.missing = False  # Or [tokens, topk]: the choices whose results do not.
        self.load(trip.seed)
        if trip.values:
            self._add_output("out_values", self.data.ids[self.mine].shape, torch.float32)
        if trip.guarded:
            self._add_outputs()

    def load(self, seed):
        """Makes the data. Later calls, which need static sizes, write into the same tensors as a graph requires."""
        self.reloaded = bool(self.inputs)
        trip = self.trip = replace(self.trip, seed=seed)
        data = self.data = Data(trip, self.rank.size)
        mine = self.mine = data.of(self.rank.rank)
        for rank in self.absent:
            data.ids[data.of(rank)] = data.owner[data.of(rank)] = -1
        static_rows = trip.static_rows(self.rank.size, len(self.held))
        ids = data.ids.split(data.sizes)
        self.placed = reference.place(ids, trip.experts, self.rank.rank, trip.layout, trip.alignment, static_rows)
        rows = self.placed.rows if static_rows is None else static_rows
        self.row_shape = (len(self.held), rows) if trip.layout == "slabs" else (rows,)

        self._put("x", (data.sent if trip.cast_by_caller else data.x)[mine])
        self._put("ids", data.ids[mine].to(trip.id_type))
        self._put("y", self._by_row(data.result(self.placed.token, self.placed.column)))
        if trip.cast_by_caller:
            self._put("scales", data.scales[mine])
        elif trip.global_scale is not None:
            self._put("global_scale", torch.tensor([trip.global_scale]))
        if trip.weights:
            self._put("late_weights" if trip.weights == "late" else "weights", data.weights[mine])
        for index, bias in enumerate(data.biases):
            self._put(f"bias{index}", bias[mine])
        if trip.values:
            token, column = self.placed.token, self.placed.column
            if trip.layout == "compact":
                token, column = token[:, None], torch.arange(trip.topk)
            self._put("values", self._by_row(data.value(self.rank.rank, token, column)))

    def _by_row(self, per_choice):
        """Rows that hold no token are NaN, which combine must never read."""
        whole = per_choice.new_full((*self.row_shape, *per_choice.shape[1:]), torch.nan)
        whole.flatten(0, len(self.row_shape) - 1)[self.placed.row] = per_choice
        return whole

    def _put(self, name, tensor):
        if name in self.inputs:
            self.inputs[name].copy_(tensor)
        elif self.trip.strided:
            self.inputs[name] = scattered(tensor, self.rank.device, self.trip.seed + len(self.inputs))
        else:
            self.inputs[name] = tensor.to(self.rank.device, copy=True)

    def _add_output(self, name, shape, dtype):
        self.guards[name] = Guarded(shape, dtype, self.rank.device)
        self.outputs[name] = self.guards[name].tensor

    def _add_outputs(self):
        trip, scales = self.trip, self.data.scales
        *slabs, rows = self.row_shape
        if not slabs and trip.max_tokens is None and trip.capacity is None:
            rows += SPARE_ROWS
        self._add_output("rows", (*slabs, rows, self.data.sent.shape[1]), self.data.sent.dtype)
        self._add_output("out", self.data.x[self.mine].shape, trip.dtype)
        if scales is not None and trip.column_major_scales:
            self._add_output("scales", (*slabs, scales.shape[1], reference.round_up(rows, 4)), scales.dtype)
            self.outputs["scales"] = self.outputs["scales"][..., :rows].mT
        elif scales is not None:
            rows = reference.round_up(rows, 128) if trip.tiled_scales else rows
            self._add_output("scales", (*slabs, rows, scales.shape[1]), scales.dtype)

    def dispatch_arguments(self, replayed=None):
        trip = self.trip
        options = {
            "scales": self.inputs.get("scales"),
            "column_major_scales": trip.column_major_scales,
            "tiled_scales": trip.tiled_scales,
            "zero": trip.zero,
            "foreign_weights": trip.foreign_weights,
            "out": self.outputs.get("rows"),
            "out_scales": self.outputs.get("scales"),
            "sms": trip.sms,
        }
        if trip.fp8 and not trip.cast_by_caller:
            options |= {"quantize": "fp8", "scale_format": trip.fp8}
        if trip.block_format and not trip.cast_by_caller:
            options |= block_formats.options(trip.block_format) | {"global_scale": self.inputs.get("global_scale")}
        if replayed is None:
            names = ("layout", "alignment", "experts", "max_tokens", "capacity")
            options |= {name: getattr(trip, name) for name in names}
            options["exact"] = trip.max_tokens is None and trip.capacity is None
        route = self.inputs["ids"] if replayed is None else replayed
        return (self.inputs["x"], route, self.inputs.get("weights")), options | trip.extra

    def combine_options(self):
        biases = [self.inputs[f"bias{index}"] for index in range(self.trip.biases)]
        return {
            "weighted": False if self.trip.weights == "unused" else None,
            "topk_weights": self.inputs.get("late_weights"),
            "sum": self.trip.sum,
            "quantize": "fp8" if self.trip.fp8_combine else None,
            "bias": biases[0] if len(biases) == 1 else biases or None,
            "out": self.outputs.get("out"),
            "values": self.inputs.get("values"),
            "out_values": self.outputs.get("out_values"),
            "add_values": self.trip.values == "added",
            "sms": self.trip.sms,
        }

    def send_dispatch(self, exchange, replayed=None):
        """Returns the function that receives."""
        arguments, options = self.dispatch_arguments(replayed)
        pending = exchange.send_dispatch(*arguments, **options)
        return lambda: self.dispatched(exchange, pending.receive())

    def send_combine(self, exchange):
        pending = exchange.send_combine(self.inputs["y"], self.batch, **self.combine_options())
        return lambda: self.combined(exchange, pending.receive())

    def dispatch(self, exchange, replayed=None):
        if self.trip.split:
            self.send_dispatch(exchange, replayed)()
        else:
            arguments, options = self.dispatch_arguments(replayed)
            self.dispatched(exchange, exchange.dispatch(*arguments, **options))

    def combine(self, exchange):
        if self.trip.split:
            self.send_combine(exchange)()
        else:
            self.combined(exchange, exchange.combine(self.inputs["y"], self.batch, **self.combine_options()))

    def dispatched(self, _exchange, batch):
        self.batch = batch

    def combined(self, _exchange, out):
        self.out = out

    def run(self, exchange, replayed=None):
        self.dispatch(exchange, replayed)
        self.combine(exchange)

    def verify(self):
        try:
            for name, guard in self.guards.items():
                guard.check(name)
            check_batch(self)
            check_combined(self)
        except AssertionError as error:
            raise AssertionError(f"{error}\nin {self.trip}") from None


def verify_all(exchange, *trials):
    exchange.synchronize()
    for trial in trials:
        trial.verify()


def run_trips(rank, *trips, exchange=None, **config):
    """Makes the trips back to back, by default on a shared exchange with `config`, then verifies them."""
    exchange = exchange or shared_exchange(rank, **config)
    trials = [Trial(rank, trip) for trip in trips]
    for trial in trials:
        trial.run(exchange)
    verify_all(exchange, *trials)
    return trials


def check_trips(rank, *trips, **config):
    """`run_trips` for a pool, which would have to send the result back."""
    run_trips(rank, *trips, **config)
