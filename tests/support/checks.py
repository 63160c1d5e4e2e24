"""Compares everything that a `Trial` received with the reference."""

import torch

from support import block_formats, cluster, reference
from support.compare import assert_same, bits
from support.memory import patterned


def check_batch(trial):
    trip, batch = trial.trip, trial.batch
    _check_routing(trial)
    _check_rows(trial, "batch.x", batch.x, trial.data.sent, trial.outputs.get("rows"))
    if trip.tiled_scales:
        rows = trial.row_shape[-1]
        assert batch.scales.shape[-2] == reference.round_up(rows, 128), f"scales have shape {batch.scales.shape}"
        _check_rows(trial, "batch.scales", block_formats.from_tiles(batch.scales, rows), trial.data.scales, None)
    elif trial.data.scales is not None:
        _check_rows(trial, "batch.scales", batch.scales, trial.data.scales, trial.outputs.get("scales"))
        if trip.column_major_scales and not trip.guarded and min(batch.scales.shape[-2:]) > 1:
            expected = (1, reference.round_up(trial.row_shape[-1], 4))
            assert batch.scales.stride()[-2:] == expected, f"scales have strides {batch.scales.stride()}"
    else:
        assert batch.scales is None, "there are scales, but none were sent"
    if "weights" not in trial.inputs:
        assert batch.weights is None, "there are weights, but none were sent"
    if trip.layout == "compact":
        _check_compact_columns(trial)
    elif "weights" in trial.inputs:
        assert batch.weights.shape == trial.row_shape, f"batch.weights has shape {list(batch.weights.shape)}"
        weights, placed = batch.weights.flatten(), trial.placed
        assert_same("batch.weights", weights, trial.data.weights[placed.token, placed.column], placed.row)
        _check_zero("batch.weights", weights, _empty_rows(trial)[0])


def _check_routing(trial):
    routing, placed, ranks, local = trial.batch.routing, trial.placed, trial.rank.size, len(trial.held)
    assert_same("counts", routing.counts, placed.counts.int())
    assert_same("offsets", routing.offsets, placed.offsets.int())
    assert_same("ends", routing.ends, (placed.offsets[:-1] + placed.counts).int())
    sizes = [0 if rank in trial.absent else size for rank, size in enumerate(trial.data.sizes)]
    assert_same("source_tokens", routing.source_tokens, torch.tensor(sizes).int())
    by_source = torch.bincount(placed.home * local + placed.expert, minlength=ranks * local)
    assert_same("source_counts", routing.source_counts, by_source.view(ranks, local).int())
    if trial.trip.layout == "compact":
        ends = torch.searchsorted(placed.token.unique(), torch.tensor(trial.data.sizes).cumsum(0))
        assert_same("source_ends", routing.source_ends, ends.int())
    if trial.trip.max_tokens is None and trial.trip.capacity is None:
        assert routing.host_counts == placed.counts.tolist(), f"host_counts is {routing.host_counts}"


def _empty_rows(trial):
    """The rows without a token that must be zero, and the others."""
    trip, placed = trial.trip, trial.placed
    empty = torch.ones(torch.Size(trial.row_shape).numel(), dtype=torch.bool)
    empty[placed.row] = False
    cleared = torch.full_like(empty, trip.zero == "unused")
    if trip.zero == "gaps" and trip.layout != "compact":
        for first, count in zip(placed.offsets.tolist(), placed.counts.tolist(), strict=False):
            cleared[first + count : first + reference.round_up(count, trip.alignment)] = True
    return (empty & cleared).nonzero().flatten(), (empty & ~cleared).nonzero().flatten()


def _check_zero(name, tensor, rows):
    zeros = torch.zeros(len(rows), *tensor.shape[1:], dtype=bits(tensor).dtype).view(tensor.dtype)
    assert_same(f"cleared rows of {name}", tensor, zeros, rows)


def _check_rows(trial, name, actual, per_token, given):
    shape = (*trial.row_shape, per_token.shape[1])
    assert actual is not None, f"{name} is missing"
    assert actual.shape == shape, f"{name} has shape {list(actual.shape)}; expected {list(shape)}"
    assert actual.device == trial.rank.device, f"{name} is on {actual.device}"
    rows = bits(actual).cpu().flatten(0, -2).view(actual.dtype)
    assert_same(name, rows, bits(per_token)[trial.placed.token].view(per_token.dtype), trial.placed.row)
    cleared, untouched = _empty_rows(trial)
    _check_zero(name, rows, cleared)
    if given is not None and actual.numel():
        assert actual.data_ptr() == given.data_ptr(), f"{name} is not the tensor that was given"
        if not trial.reloaded:
            assert_same(f"empty rows of {name}", rows, patterned((len(untouched), shape[-1]), rows.dtype), untouched)
        spare = given[..., shape[-2] :, :]
        assert_same(f"rows past the end of {name}", spare, patterned(spare.shape, spare.dtype))


def _check_compact_columns(trial):
    batch, data = trial.batch, trial.data
    tokens = trial.placed.token.unique()
    here = data.owner[tokens] == trial.rank.rank
    ids = torch.full((*trial.row_shape, trial.trip.topk), -1)
    ids[: len(tokens)] = torch.where(here, data.ids[tokens] - trial.held.start, -1)
    assert_same("batch.ids", batch.ids, ids.to(batch.ids.dtype))
    if "weights" in trial.inputs:
        weights = data.weights[tokens] if trial.trip.foreign_weights else torch.where(here, data.weights[tokens], 0)
        assert_same("batch.weights", batch.weights, weights, torch.arange(len(tokens)))
        _check_zero("batch.weights", batch.weights, _empty_rows(trial)[0])


def expected_sums(trial, missing):
    """The output and the values, if any, without the choices that `missing` marks."""
    trip, data, mine = trial.trip, trial.data, trial.mine
    compact = trip.layout == "compact"
    token, column = torch.arange(mine.start, mine.stop)[:, None], torch.arange(trip.topk)
    owner = torch.where(torch.as_tensor(missing), -1, data.owner[mine])
    weights = data.weights[mine] if trip.weights in ("early", "late") and not compact else None
    biases = [bias[mine] for bias in data.biases]
    sites = cluster.current().sites(trial.rank.size)
    link = block_formats.through_fp8 if trip.fp8_combine else None
    expected = reference.combine(data.result(token, column), owner, weights, trip.sum, biases, compact, sites, link)
    if trip.values == "added":
        per_rank = [data.value(rank, token, column) * (owner == rank).any(1, True) for rank in range(trial.rank.size)]
        return expected, sum(per_rank)
    return expected, torch.where(owner >= 0, data.value(owner, token, column), 0) if trip.values else None


def check_combined(trial):
    sums, values = expected_sums(trial, trial.missing)
    assert_same("combined", trial.out, sums)
    if trial.trip.guarded:
        assert_same("the given `out`", trial.outputs["out"], sums)
    if values is not None:
        assert_same("out_values", trial.outputs["out_values"], values)
