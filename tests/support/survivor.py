"""A `Trial` on an exchange that carries on, which may lose ranks at any moment. It waits for each call's mask."""

from itertools import combinations

import torch

from support.checks import expected_sums
from support.compare import bits
from support.trial import Trial


def masked_ranks(exchange):
    return set(exchange.masked().nonzero().flatten().tolist())


class Survivor(Trial):
    def dispatched(self, exchange, batch):
        """What a masked rank sent is absent, or else all zeros. The experts' output follows the rows that came."""
        self.batch, self.lost_in_dispatch = batch, masked_ranks(exchange)
        tokens = batch.routing.source_tokens.tolist()
        self.absent = {rank for rank in self.lost_in_dispatch if tokens[rank] == 0}
        if self.absent:
            del self.inputs["y"]
            self.inputs.pop("values", None)
            self.load(self.trip.seed)
        data = self.data
        for rank in self.lost_in_dispatch:
            for numbers in (data.sent, data.scales, data.weights):
                if numbers is not None:
                    bits(numbers)[data.of(rank)] = 0
            data.owner[data.of(rank)] = -1

    def combined(self, exchange, out):
        """Of a rank that was masked meanwhile, each token has all that it returns or nothing."""
        self.out, self.lost_in_combine = out, masked_ranks(exchange) - self.lost_in_dispatch
        self.missing = self.without(self.lost_in_dispatch | self.lost_in_combine)
        for count in range(len(self.lost_in_combine)):
            for lost in combinations(self.lost_in_combine, count):
                missing = self.without(self.lost_in_dispatch.union(lost))
                sums, values = expected_sums(self, missing)
                fits = (bits(sums) == bits(out).cpu()).all(1)
                if values is not None:
                    fits &= (values == self.outputs["out_values"].cpu()).all(1)
                self.missing[fits] = missing[fits]

    def without(self, ranks):
        """[tokens, topk]: the choices of those ranks' experts."""
        return torch.isin(self.data.owner[self.mine], torch.tensor(sorted(ranks), dtype=torch.int64))
