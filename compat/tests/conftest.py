import pytest

from support.cluster import Cluster
from support.plugin import *  # noqa: F403


@pytest.fixture(params=[pytest.param(1, id="one-node"), pytest.param(2, id="two-nodes", marks=pytest.mark.nodes)])
def brief_pool(node_pool, request):
    """Each device on one node and on two, for calls whose other clusters the library's own tests cover."""
    return node_pool.across(Cluster(request.param))
