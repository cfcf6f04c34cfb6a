"""Plain programs with ranks: alone, under torchrun, and on two hosts."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from token_xray._ranks.launch import started
from token_xray._ranks.torchrun import torchrun

PROGRAM = "ranks-test-program"
LOOPBACK = "0100007F"


def start(*command, **variables):
    environment = {**os.environ, **variables}
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)


def lines(process):
    return process.communicate(timeout=600)[0].splitlines()


@contextmanager
def joined_by_variables(*command):
    # A socket that is bound but not listening keeps the port from others, and lets rank 0 have it.
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(reserved.getsockname()[1])}
        job |= {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
        first, second = (start(*command, RANK=rank, **job) for rank in "01")
        with first, second:
            try:
                yield first, second
            finally:
                first.kill()
                second.kill()


def test_parallel_runs_of_a_plain_program_do_not_collide(family):
    for process in [start(PROGRAM, "300", "world=3", "scale") for _ in range(2)]:
        assert lines(process) == ["pass on 3", "ranks-disagree on 2"]
    family.assert_leaves_nothing()


def test_ranks_listen_on_loopback_and_end_with_a_killed_parent(family):
    with start(PROGRAM, "900", "wait") as parent:
        try:
            family.wait_until(lambda: len(family.listening()) >= 2)
            assert set(family.listening()) == {LOOPBACK}
        finally:
            parent.kill()
    family.assert_leaves_nothing()


def test_under_torchrun_every_rank_gets_each_report(family):
    printed = torchrun(3, [PROGRAM, "300", "right", "scale", "world=2"], 600)
    assert sorted(printed.splitlines()) == sorted(
        ["pass on 3", "ranks-disagree on 3", "pass on 2"] * 3
    )
    family.assert_leaves_nothing()


def test_the_torchrun_of_the_scenarios_listens_on_loopback_and_ends_its_ranks(family):
    with started(
        "token_xray._ranks.torchrun", ["--nproc-per-node=2", "--no-python", PROGRAM, "900", "wait"]
    ):
        family.wait_until(lambda: len(family.listening()) >= 3)
        assert set(family.listening()) == {LOOPBACK}
    family.assert_leaves_nothing()


@pytest.mark.parametrize(
    ("fault", "timeout", "words"),
    [
        ("throw", "300", "threw: no such shard"),
        ("kill", "300", "gave no answer"),
        ("freeze", "5", "gave no answer"),
        ("skip", "5", "finished after 0 collective calls"),
    ],
)
def test_ranks_that_join_by_variables_name_the_one_that_failed(fault, timeout, words):
    with joined_by_variables(PROGRAM, timeout, fault) as (first, _):
        assert lines(first)[0].startswith(f"measure_ddp: rank 1 of 2 {words}")


def test_a_python_step_may_start_the_group_and_a_lost_store_is_rank_0s_failure():
    with joined_by_variables(sys.executable, Path(__file__).with_name("own_group.py")) as ranks:
        measured = "per-rank-mean Read on 2 ranks, under DDP."
        assert [lines(rank) for rank in ranks] == [[measured], [measured, "died 0"]]


@pytest.mark.parametrize(
    ("name", "value"), [("RANK", "2"), ("WORLD_SIZE", "two"), ("MASTER_PORT", "65536")]
)
def test_a_bad_variable_is_named(name, value):
    job = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    (line,) = lines(start(PROGRAM, "5", "right", **{**job, name: value}))
    assert f"{name} must be a number" in line
    assert f'but is "{value}"' in line


def test_two_hosts_in_network_namespaces():
    if not (shutil.which("unshare") and shutil.which("nsenter") and shutil.which("ip")):
        pytest.skip("needs unshare, nsenter and ip")
    isolated = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
    trial = subprocess.run(
        [*isolated, "ip", "link", "add", "type", "veth"], capture_output=True, text=True
    )
    if trial.returncode != 0:
        pytest.skip(f"this user cannot make network namespaces: {trial.stderr.strip()}")

    folder = Path(__file__).parent
    on_rank = f'{PROGRAM} 300 right scale && "$0" "$1"'
    command = ["sh", "-c", on_rank, sys.executable, folder / "under_torchrun.py"]
    hosts = subprocess.run(
        [*isolated, "bash", folder / "two_hosts.sh", sys.executable, *command],
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert hosts.returncode == 0, hosts.stderr
    expected = ["pass on 2", "ranks-disagree on 2", "Read on 2 ranks, under DDP."]
    assert sorted(hosts.stdout.splitlines()) == sorted(expected * 2)
