"""Any valid mix of a trip's options."""

import torch

from support.reference import round_up
from support.trip import LAYOUTS, ROUTINGS, ROW_TYPES, SCALE_FORMATS, SUMS, Trip


def random_trip(generator, tokens, hidden, experts, topk, seed):
    """`generator` is a `random.Random`, and `tokens` has a number for each rank."""

    def one_of(*choices):
        return generator.choice(choices)

    def flag():
        return one_of(False, True)

    routing = one_of(*ROUTINGS[:-1], *ROUTINGS)
    layout = one_of(*LAYOUTS)
    compact = layout == "compact"
    alignment = 1 if compact else one_of(1, 3, 8, 128 if experts <= 40 else 2)
    max_tokens = max(*tokens, 1) + one_of(0, 5) if flag() and (layout != "slabs" or experts <= 40) else None
    # Repeated ids can outgrow a default slab.
    repeats_in_slab = max_tokens and layout == "slabs" and routing == "repeated"
    fp8 = one_of(None, None, *SCALE_FORMATS)
    weights = one_of("early", None) if compact else one_of("early", "late", "unused", None)
    return Trip(
        tokens=tokens,
        hidden=hidden,
        experts=experts,
        topk=topk,
        dtype=one_of(*ROW_TYPES),
        id_type=one_of(torch.int64, torch.int32),
        routing=routing,
        seed=seed,
        strided=one_of(False, False, True),
        guarded=flag(),
        split=flag(),
        sms=one_of(None, None, 1, 3),
        layout=layout,
        alignment=alignment,
        max_tokens=max_tokens,
        capacity=round_up(max(sum(tokens), 1) * topk, alignment) if repeats_in_slab else None,
        zero=one_of("none", "gaps", "unused"),
        fp8=fp8,
        cast_by_caller=bool(fp8) and flag(),
        column_major_scales=bool(fp8) and flag(),
        foreign_weights=compact and bool(weights) and flag(),
        weights=weights,
        sum=one_of(*SUMS),
        biases=one_of(0, 0, 1, 2),
        values=one_of(None, "owner", "added" if compact else None),
    )
