"""Calls under torch.compile. Ranks have different numbers of tokens, so they compile different graphs."""

import gc
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import expertway
from dense_layer import check_moe, new_moe
from expertway.autograd.backward import Call
from gradient_case import Case, layer_by_replay, run_experts
from support.pool import DEADLINE, shared_exchange
from support.trip import LAYOUTS

COMPILE_SECONDS = 5 * DEADLINE  # One rank may wait that long for another's compiler.
TWO_RANKS = partial(Case, tokens=(9, 0), chosen_experts=7)


def compiled(function, backend="aot_eager", fullgraph=True):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=fullgraph)


def patient_exchange(rank, **config):
    return shared_exchange(rank, timeout=COMPILE_SECONDS, **config)


def run(pool, function, *args):
    pool.run(2, function, *args, deadline=COMPILE_SECONDS)


def check_compiled(rank, case, layer=None):
    case.check(rank, patient_exchange(rank), compiled(layer or case.layer))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("max_tokens", [None, 27], ids=["exact", "static"])
def test_one_graph_has_the_gradients_of_one_process(node_pool, layout, max_tokens):
    weights = "combine" if max_tokens and layout != "compact" else "dispatch"
    options = {"layout": layout, "alignment": 4, "max_tokens": max_tokens}
    run(node_pool, check_compiled, TWO_RANKS(weights=weights, dispatch=options, sum="at_home"))


def test_replays_and_learning_only_the_weights(node_pool):
    run(node_pool, check_compiled, TWO_RANKS(learned=("weights",), dtype=torch.bfloat16), layer_by_replay)


def checkpoint_inside(rank):
    case, exchange = TWO_RANKS(), patient_exchange(rank)
    case.check(rank, exchange, compiled(lambda *given: checkpoint(case.layer, *given, use_reentrant=False)))


@pytest.mark.skipif(torch.__version__ < "2.16", reason="torch 2.11 raises while it saves the graph's tensors")
def test_a_checkpoint_inside_a_graph(node_pool):
    run(node_pool, checkpoint_inside)


def checkpoint_outside(rank):
    case, exchange = TWO_RANKS(), patient_exchange(rank)
    layer = compiled(case.layer)
    for reentrant in (False, True):
        case.check(rank, exchange, partial(checkpoint, layer, use_reentrant=reentrant))


def test_a_checkpoint_around_a_graph(node_pool):
    run(node_pool, checkpoint_outside)


def leave_the_graph(rank):
    def layer(exchange, x, ids, weights, matrices, bias, second_bias):
        batch = compiled_dispatch(exchange, x, ids, weights)
        assert batch.routing.host_counts == batch.counts.tolist()
        assert int((expertway.routes(batch).rows >= 0).sum()) == len(batch.x)
        return exchange.combine(run_experts(batch, matrices), batch, bias=(bias, second_bias))

    compiled_dispatch = compiled(lambda exchange, *given: exchange.dispatch(*given, experts=7))
    TWO_RANKS().check(rank, patient_exchange(rank), layer)

    load = torch.zeros(4 - rank.rank, dtype=torch.int32, device=rank.device)
    case = TWO_RANKS(dispatch={"expert_load": load})
    case.check(rank, patient_exchange(rank), compiled(case.layer, fullgraph=False))
    assert load.sum() > 0
    with pytest.raises(torch._dynamo.exc.Unsupported, match="expert_load"):
        case.check(rank, patient_exchange(rank), compiled(case.layer))


def test_batches_leave_a_graph_and_other_options_break_it(node_pool):
    run(node_pool, leave_the_graph)


def train_with_inductor(rank):
    def live_calls():
        return sum(type(each) is Call for each in gc.get_objects())

    layer = new_moe(patient_exchange(rank))
    forward = compiled(layer, "inductor")
    # The caches do not notice a change to an operator's backward pass. Probing for vector instructions is slow.
    settings = {"fx_graph_cache": False, "compile_threads": 1, "cpp.vec_isa_ok": False}
    with torch._inductor.config.patch(settings):
        check_moe(rank, layer, (6, 6), forward)
        before = live_calls()
        with torch.compiler.set_stance("fail_on_recompile"):
            check_moe(rank, layer, (6, 6), forward, seed=1)
    assert live_calls() == before


def test_inductor_compiles_the_module_once_for_any_routing(node_pool):
    run(node_pool, train_with_inductor)
