"""The command under each launcher, and with ranks missing. This does not depend on the device, so it uses the CPU."""

import json
import multiprocessing
import os
import shutil
import socket
import sys
import threading
from pathlib import Path

import pytest
import torch.distributed as dist

from command_line import expertway_command
from expertway.command.job import Job, find_job, first_host
from expertway.command.joined_ranks import JoinedRanks
from expertway.command.outcome import UsageError
from expertway.launch import RankError
from test_programs import output_of

OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "9", "OMPI_COMM_WORLD_SIZE": "16", "OMPI_COMM_WORLD_LOCAL_RANK": "1"}
SRUN = {"SLURM_PROCID": "3", "SLURM_LOCALID": "1", "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NODELIST": "gpu[07-08]"}
TORCHRUN = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "MASTER_ADDR": "head", "MASTER_PORT": "29500"}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (SRUN, ("srun", 3, 4, 1, False, "gpu07")),
        (SRUN | {"MASTER_ADDR": " head "}, ("srun", 3, 4, 1, False, "head")),
        (SRUN | {"SLURM_STEP_NUM_NODES": "1"}, ("srun", 3, 4, 1, True, "127.0.0.1")),
        (SRUN | TORCHRUN, ("torchrun", 5, 8, 1, False, "head")),
        (SRUN | OPEN_MPI, ("mpirun", 9, 16, 1, False, None)),
        (OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "16"}, ("mpirun", 9, 16, 1, True, "127.0.0.1")),
        (
            {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"},
            ("mpirun", 1, 2, 1, True, "127.0.0.1"),
        ),
    ],
)
def test_a_rank_finds_its_place(environment, expected):
    assert find_job(environment)[:6] == expected


@pytest.mark.parametrize(
    "environment",
    [
        {},
        {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NTASKS": "8"},
        {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_STEP_NUM_TASKS": "1", "SLURM_STEP_NUM_NODES": "1"},
        {"RANK": "0", "WORLD_SIZE": "2"},
    ],
    ids=["nothing", "a batch script", "an interactive shell", "a pod before torchrun"],
)
def test_a_process_that_is_no_rank_starts_its_own(environment):
    assert find_job(environment) is None


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"RANK": "8"}, "RANK is '8'"),
        ({"MASTER_PORT": "x"}, "MASTER_PORT is 'x'"),
        ({"MASTER_ADDR": ""}, "MASTER_ADDR is not"),
    ],
)
def test_bad_variables_are_named(change, cause):
    with pytest.raises(UsageError, match=cause):
        find_job(TORCHRUN | change)


def test_the_ranks_of_a_step_share_a_port_and_steps_do_not():
    ports = [find_job(SRUN | {"SLURM_PROCID": rank, "SLURM_STEP_ID": step}).port for rank, step in ("00", "10", "01")]
    assert ports[0] == ports[1] != ports[2]


@pytest.mark.parametrize(
    ("nodes", "first"), [("a,b", "a"), ("gpu[009-012,20],x", "gpu009"), ("r[1-2]n[3,5].ib,r3n1", "r1n3.ib")]
)
def test_slurm_node_lists(nodes, first):
    assert first_host(nodes) == first


def test_several_hosts_without_mpi4py_are_told_what_to_set(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(UsageError, match="-x MASTER_ADDR"):
        JoinedRanks(find_job(OPEN_MPI), "cpu", timeout=60)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _call_and_leave(pipe, environment, function, rank, *arguments):
    os.environ.clear()  # The fork server has that of the test which started it.
    os.environ.update(environment)
    pipe.send(function(rank, *arguments))
    os._exit(0)  # A step may still be stuck.


def in_processes(ranks, function, *arguments):
    """Each rank's result of `function(rank, ...)`, or None if its process died."""
    context, results = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(["expertway.command.main"])
    started = []
    try:
        for rank in ranks:
            ours, theirs = context.Pipe()
            with theirs:
                started.append(
                    (
                        context.Process(
                            target=_call_and_leave, args=(theirs, dict(os.environ), function, rank, *arguments)
                        ),
                        ours,
                    )
                )
                started[-1][0].start()
        for _, pipe in started:
            assert pipe.poll(120), "a rank hangs"
            try:
                results.append(pipe.recv())
            except EOFError:
                results.append(None)
        return results
    finally:
        for process, _ in started:
            process.kill()
            process.join()


def as_a_slurm_task(rank, size, port, *arguments):
    os.environ.update(SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank), SLURM_STEP_NUM_TASKS=str(size))
    os.environ.update(SLURM_STEP_NUM_NODES="1", MASTER_PORT=str(port))
    return expertway_command(*arguments, "--device=cpu", "--json")


def test_srun():
    first, second = in_processes([0, 1], as_a_slurm_task, 2, free_port(), "doctor")
    report = json.loads(first[1])
    assert (report["passed"], report["launcher"], len(report["pairs"])) == (True, "srun", 1)
    assert (first[0], second) == (0, (0, "", ""))


def test_a_rank_that_never_comes_is_named():
    ((code, output, _),) = in_processes([0], as_a_slurm_task, 3, free_port(), "doctor", "--timeout=0.5")
    (check,) = json.loads(output)["checks"]
    assert code == 3
    assert check["detail"].startswith("ranks 1-2 of 3 did not arrive")
    assert check["advice"]


def test_the_others_say_so_if_it_is_rank_0():
    ((code, _, errors),) = in_processes([1], as_a_slurm_task, 2, free_port(), "bench", "--timeout=0.2")
    assert code == 3
    assert "rank 0 did not answer at 127.0.0.1" in errors


def test_a_port_in_use_is_named_and_its_silence_is_not_waited_for():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ranks = in_processes([0, 1], as_a_slurm_task, 2, listener.getsockname()[1], "doctor", "--timeout=0.2")
    for code, output, errors in ranks:
        assert code == 3
        assert "set MASTER_PORT" in output + errors


def listening_addresses(_rank):
    sockets = {os.path.realpath(path).rpartition("[")[2].rstrip("]") for path in Path("/proc/self/fd").iterdir()}
    rows = [line.split() for name in ("tcp", "tcp6") for line in Path("/proc/net", name).read_text().splitlines()[1:]]
    return sorted({row[1].split(":")[0] for row in rows if row[3] == "0A" and row[9] in sockets})


def fail_on(rank, victim, fault):
    dist.barrier(rank.group)
    if rank.rank == victim:
        {"sticks": threading.Event().wait, "dies": lambda: os._exit(1), "raises": lambda: 1 / 0}[fault]()


def meet_then_fail(rank, port, victim, fault):
    ranks = JoinedRanks(Job("srun", rank, 2, rank, True, "127.0.0.1", port, False), "cpu", timeout=60)
    addresses = ranks.run(listening_addresses, timeout=60)
    with pytest.raises(RankError) as caught:
        ranks.run(fail_on, victim, fault, timeout=60 if fault == "raises" or victim == 0 else 1)
    ranks.close()
    return addresses, str(caught.value)


@pytest.mark.parametrize(
    ("victim", "fault", "words"),
    [
        (1, "sticks", "rank 1 of 2 did not finish"),
        (1, "raises", "ZeroDivisionError"),
        (0, "dies", "rank 0 has gone"),
    ],
)
def test_local_ranks_listen_on_loopback_and_all_hear_of_a_fault(victim, fault, words):
    survivors = list(filter(None, in_processes([0, 1], meet_then_fail, free_port(), victim, fault)))
    assert len(survivors) == (1 if fault == "dies" else 2)
    for addresses, message in survivors:
        assert addresses == [["0100007F"]] * 2
        assert words in message


def test_torchrun():
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    arguments = ["bench", "--device=cpu", "--model=olmoe", "--tokens=2", "--against", "--json"]
    report = json.loads(output_of(sys.executable, *launcher, "-m", "expertway", *arguments))
    assert (report["launcher"], len(report["ranks"]), len(report["results"])) == ("torchrun", 2, 1)


@pytest.mark.skipif(not shutil.which("mpirun"), reason="mpirun is not installed")
def test_mpirun_needs_no_mpi4py():
    program = "import sys; sys.modules['mpi4py'] = None; from expertway.command.main import main; main()"
    arguments = ["doctor", "--device=cpu", "--quick", "--json"]
    report = json.loads(
        output_of("mpirun", "--host", "localhost:2", "-n", "2", sys.executable, "-c", program, *arguments)
    )
    assert (report["passed"], report["launcher"], len(report["ranks"])) == (True, "mpirun", 2)
