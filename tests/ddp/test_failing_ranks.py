"""Python ranks that go wrong. Their functions need no model, so transformers is not loaded."""

import ctypes
import os
import pickle
import signal
import subprocess
import sys

import pytest
import torch.distributed as dist
from token_xray import RankFailure
from token_xray._ranks.launch import run_on_ranks

LOOPBACK = "0100007F"


def throws_beside_a_child():
    subprocess.Popen(["sleep", "1000"])
    raise KeyError("no such shard")


@pytest.mark.parametrize(
    ("misbehaves", "timeout", "kind", "words"),
    [
        (throws_beside_a_child, 300, "threw", "threw: KeyError: 'no such shard'"),
        (lambda: ctypes.string_at(0), 300, "died", "signal 11"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), 300, "died", "signal 9"),
        (signal.pause, 5, "timed_out", "did not finish the step within 5 s"),
        (lambda: None, 300, "out_of_step", "finished after 1 collective call, but rank 0"),
    ],
    ids=["throws", "crashes", "is killed", "freezes", "makes fewer calls"],
)
def test_a_failing_rank_is_named_with_its_output(family, misbehaves, timeout, kind, words):
    def function():
        dist.barrier()
        os.write(1, b"." * 300_000 + b"\xff last words of %d\n" % dist.get_rank())
        (misbehaves if dist.get_rank() == 1 else dist.barrier)()
        return ""

    with pytest.raises(RankFailure, match=r"^run: rank 1 of 2 ") as caught:
        run_on_ranks("run", function, 2, timeout, shared_module="torch")
    failure = pickle.loads(pickle.dumps(caught.value))
    assert (failure.rank, failure.kind) == (1, kind)
    assert words in str(failure)
    assert "last words of 1" in str(failure)
    assert failure.output in str(failure)
    if kind == "threw":
        assert "(misbehaves if dist.get_rank() == 1" in failure.output
    family.assert_leaves_nothing()


def test_ranks_listen_on_loopback_and_end_with_a_killed_parent(family):
    program = (
        "import signal; from token_xray._ranks.launch import run_on_ranks;"
        "run_on_ranks('run', lambda: signal.pause(), 2, 900, 'torch')"
    )
    with subprocess.Popen([sys.executable, "-c", program]) as parent:
        try:
            family.wait_until(lambda: len(family.listening()) >= 2)
            assert set(family.listening()) == {LOOPBACK}
        finally:
            parent.kill()
    family.assert_leaves_nothing()
