"""Keeps a layer with spare slots out of compiled graphs. Importing this loads the compiler."""

import torch

from expertway.nn.experts import Experts

run_with_replicas = torch.compiler.disable(  # type: ignore[no-untyped-call]
    Experts._run_with_replicas, reason="experts with spare slots run outside the graph; compile without fullgraph=True"
)
