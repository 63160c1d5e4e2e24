"""The check of a dispatch: each token's checksums, ids and weights travel apart from it, to be compared with it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from expertway import _native
from expertway.batch import Batch
from expertway.debug import casts
from expertway.debug.checksums import bits, checksums, of_rows
from expertway.debug.choices import Choices
from expertway.debug.findings import Call, first_of, row_name
from expertway.debug.inputs import LentRows
from expertway.options import word
from expertway.routing import sent_ids


class DispatchCheck:
    """Its arguments are those of the call."""

    def __init__(
        self,
        call: Call,
        x: Tensor,
        route: Tensor | _native.Routing,
        weights: Tensor | None,
        options: Mapping[str, Any],
    ) -> None:
        self.call = call
        self._x, self._route, self._weights, self._options = x, route, weights, options
        self._quantize = word(options.get("quantize"))

    def send(self, shadow: _native.Exchange) -> None:
        """A fresh compact dispatch even for a replay, so that it shares no route or position with the call."""
        route, weights = self._route, self._weights
        if isinstance(route, Tensor):
            ids, experts = route.clone(), self._options.get("experts")
        else:
            ids, experts = sent_ids(route), route.experts
        options = {"layout": "compact", "exact": True, "experts": experts, "foreign_weights": True}
        options |= {name: self._options.get(name) for name in ("sms", "expert_map")}
        weights = None if weights is None else weights.detach().clone()
        self.pending = shadow.send_dispatch(self._seals(), ids, weights, options)

    def lend(self) -> LentRows:
        tokens = self._tokens()
        return LentRows("x", self._x, tokens, torch.full_like(tokens, self.call.rank), tokens)

    def prepare(self) -> None:
        """A dispatch's receive half takes no new input."""

    def receive(self) -> None:
        self.pending.receive()

    @staticmethod
    def outputs(result: Any) -> dict[str, Tensor | None]:
        return {f"batch.{name}": getattr(Batch._make(result), name) for name in ("x", "scales", "weights", "ids")}

    def verify(self, result: Any) -> None:
        batch, seals = Batch._make(result), Batch._make(self.pending.result())
        arrived, sent = Choices.of(batch.routing), Choices.of(seals.routing)
        self._verify_same_choices(arrived, sent)
        assert seals.ids is not None
        experts = seals.ids[sent.row, sent.column].long()
        self._verify_places(batch, arrived, experts)
        self._verify_counts(batch, experts)
        self._report_first(batch, arrived, self._differences(batch, arrived.row, seals, sent))

    def _cast(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        scale_format = word(self._options.get("scale_format"), "float")
        if self._quantize == "nvfp4" and scale_format == "ue8m0":
            return casts.to_nvfp4_with_ue8m0(rows)
        if self._quantize == "nvfp4":
            return casts.to_nvfp4(rows, self._options.get("global_scale"))
        if self._quantize == "mxfp8":
            return casts.to_mxfp8(rows)
        return casts.to_fp8(rows, scale_format)

    def _tokens(self) -> Tensor:
        return torch.arange(len(self._x), device=self._x.device)

    def _row_checksums(self, rows: Tensor) -> Tensor:
        return checksums(casts.with_one_nan(rows) if self._quantize in ("fp8", "mxfp8") else rows)

    def _seals(self) -> Tensor:
        """int64 [tokens, 1 or 2]: the checksum of each row as it should arrive, then that of its scales."""

        def after_cast(block: Tensor) -> Tensor:
            rows, scales = self._cast(block)
            return torch.stack([self._row_checksums(rows), checksums(scales)], 1)

        if self._quantize != "none":
            return of_rows(self._x, self._tokens(), after_cast)
        parts = (self._x, self._options.get("scales"))
        return torch.stack([of_rows(part, self._tokens()) for part in parts if part is not None], 1)

    def _verify_same_choices(self, arrived: Choices, sent: Choices) -> None:
        if torch.equal(arrived.keys(), sent.keys()):
            return
        for some, others, problem in ((sent, arrived, "did not arrive"), (arrived, sent, "arrived but was not sent")):
            if (index := first_of(~torch.isin(some.keys(), others.keys()))) is not None:
                source, token, column, row = (int(each[index]) for each in some)
                problem = f"choice {column} of token {token} of rank {source} {problem}"
                raise self.call.error(problem, row if some is arrived else None, source, token)

    def _verify_places(self, batch: Batch, arrived: Choices, experts: Tensor) -> None:
        routing = batch.routing
        if routing.layout == "compact":
            outside = arrived.row >= routing.rows
        else:
            place = arrived.row - routing.offsets[experts]
            outside = (place < 0) | (place >= routing.counts[experts]) | (arrived.row >= batch.x.shape[:-1].numel())
        self._report_first(batch, arrived, [("batch.x", "is not among the rows of its expert", outside)])

    def _verify_counts(self, batch: Batch, experts: Tensor) -> None:
        sent = experts.bincount(minlength=batch.routing.local_experts)
        if (expert := first_of(batch.counts != sent)) is not None:
            counted = int(batch.counts[expert])
            raise self.call.error(f"batch.counts[{expert}] is {counted}, but {int(sent[expert])} rows were sent")

    def _differences(self, batch: Batch, rows: Tensor, seals: Batch, sent: Choices) -> list[tuple[str, str, Tensor]]:
        """For each part of the batch, which choices have it wrong."""
        distinct, index = torch.unique(rows, return_inverse=True)  # A compact row serves several choices.
        expected = seals.x[sent.row]
        unsealed, unlike = "does not match its checksum", "is not what was sent"
        found = [("batch.x", unsealed, of_rows(batch.x, distinct, self._row_checksums)[index] != expected[:, 0])]
        if batch.scales is not None:
            scales = batch.scales
            if self._options.get("tiled_scales"):
                scales = casts.untiled(scales)[..., : batch.x.shape[-2], :]
            found.append(("batch.scales", unsealed, of_rows(scales, distinct)[index] != expected[:, 1]))
        assert seals.ids is not None
        ids = seals.ids[sent.row]
        if batch.ids is not None:
            found.append(("batch.ids", unlike, (batch.ids[rows] != ids).any(1)))
        if batch.weights is not None and seals.weights is not None:
            got, weights = bits(batch.weights), bits(seals.weights)[sent.row]
            if batch.ids is None:
                wrong = got.flatten()[rows] != weights.gather(1, sent.column[:, None])[:, 0]
            else:
                wrong = (got[rows] != (weights if self._options.get("foreign_weights") else weights * (ids >= 0))).any(
                    1
                )
            found.append(("batch.weights", unlike, wrong))
        return found

    def _report_first(self, batch: Batch, arrived: Choices, found: list[tuple[str, str, Tensor]]) -> None:
        """`found` has entries of a part's name, its problem, and which choices have that."""
        bad = torch.stack([wrong for _, _, wrong in found]).any(0).nonzero().flatten()
        if len(bad) == 0:
            return
        index = bad[arrived.row[bad].argmin()]
        name, problem = next((name, problem) for name, problem, wrong in found if wrong[index])
        source, token, _, row = (int(each[index]) for each in arrived)
        count = len(torch.unique(arrived.row[bad]))
        where = f"{row_name(name, row, batch.x)}, token {token} of rank {source},"
        raise self.call.error(f"{where} {problem} (bad rows: {count})", row, source, token)
