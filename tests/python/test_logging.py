"""What goes to Python's `logging`."""

import logging
import logging.handlers
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import expertway
from expertway.launch import LocalRanks
from support.cluster import Cluster, needs_network
from support.pool import DEADLINE, new_exchange


def test_an_exchange_logs_its_life_and_no_call(caplog):
    caplog.set_level(logging.DEBUG, "expertway")
    with expertway.Exchange(device="cpu", experts=2, sms=1, carry_on=True, statistics=True) as exchange:
        batch = exchange.dispatch(torch.ones(1, 8), torch.tensor([[1]]))
        exchange.combine(batch.x, batch)
        exchange.rejoin()
    assert {(record.name, record.levelname) for record in caplog.records} == {("expertway", "INFO")}
    created, rejoined, closed = caplog.messages
    assert created.startswith("rank 0 of 1 created an exchange on the CPU: 1 threads (1 asked for")
    assert created.endswith("keeps statistics")
    assert rejoined.startswith("rank 0 of 1 rejoined")
    assert closed == "rank 0 of 1 closes its exchange"


def log_across_nodes(rank):
    Cluster(2).enter(rank.rank, rank.size)
    handler = logging.handlers.BufferingHandler(100)
    logging.getLogger("expertway").addHandler(handler)
    logging.getLogger("expertway").setLevel(logging.INFO)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("EXPERTWAY_PROVIDER")
        for _ in range(2):
            with new_exchange(rank, window_bytes=2 << 20) as exchange:
                transport = exchange.transport
    return transport, [(record.levelname, record.getMessage()) for record in handler.buffer]


@needs_network
@pytest.mark.skipif(Path("/dev/infiniband").exists() or Path("/dev/cxi0").exists(), reason="has an RDMA device")
def test_the_choice_of_transport_is_explained_and_tcp_warns_once():
    with LocalRanks(2, preload=["pytest"]) as ranks:  # New processes, in which nothing has been said yet.
        transport, records = ranks.run(log_across_nodes, timeout=DEADLINE)[0]
    assert [level for level, _ in records] == ["WARNING"] + ["INFO"] * 4
    assert "no RDMA device" in records[0][1]
    assert f"node 0 of 2, in relay mode, by {transport.provider} over {transport.nics[0]}" in records[1][1]
    assert transport.reason in records[1][1]


def test_a_program_may_end_with_its_exchange_open():
    program = "import logging, expertway; logging.basicConfig(level='INFO'); kept = expertway.Exchange(device='cpu')"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert done.stderr.startswith("INFO:expertway:rank 0 of 1 created")
    assert "Error" not in done.stderr


def test_ctrl_c_while_a_line_is_logged_is_not_lost(monkeypatch):
    def press_ctrl_c(_message):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(logging.getLogger("expertway"), "info", press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        expertway.Exchange(device="cpu")
