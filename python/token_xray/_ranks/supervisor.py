"""The process that forks the ranks, and tells the core's Supervisor what they do.

It imports torch and transformers once for all ranks. The user's own process cannot be forked in
its place, because it may hold threads or a GPU.
"""

import importlib
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from multiprocessing.connection import wait
from typing import IO

from token_xray import _core
from token_xray._ranks.launch import Job
from token_xray._ranks.rank import die_with, serve
from token_xray._ranks.rank_states import RankFailure


class _Rank:
    def __init__(self, job: Job, index: int, store: IO[bytes]) -> None:
        self.index, self.output_is_open = index, True
        self.states, theirs = multiprocessing.Pipe(duplex=False)
        self.output, printed = os.pipe()
        os.set_blocking(self.output, False)
        parent = os.getpid()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                die_with(parent)
                serve(job, index, store.fileno(), theirs, printed)
            finally:
                os._exit(0)
        theirs.close()
        os.close(printed)

    def listen(self, supervisor: _core.Supervisor) -> None:
        # This is asked first, so that all which the rank wrote before it ended is read below. It
        # does not reap the process, so that its id cannot be reused before `end`.
        change = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT)
        with suppress(EOFError, OSError):
            while self.states.poll():
                supervisor.reported(self.index, self.states.recv_bytes())
        with suppress(BlockingIOError):
            printed = os.read(self.output, 1 << 20)
            self.output_is_open = bool(printed)
            supervisor.printed(self.index, printed)
        stopped = change is not None and change.si_code == os.CLD_STOPPED
        supervisor.set_stopped(self.index, stopped)
        if change is not None and not stopped:
            sign = 1 if change.si_code == os.CLD_EXITED else -1
            supervisor.ended(self.index, sign * change.si_status)

    def end(self) -> None:
        """Kills the rank and what it started."""
        for kill in (os.kill, os.killpg):
            with suppress(ProcessLookupError):
                kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)


def _run(job: Job) -> list[str]:
    with ExitStack() as stack:
        store = stack.enter_context(tempfile.TemporaryFile())
        ranks = []
        for index in range(job.world):
            ranks.append(_Rank(job, index, store))
            stack.callback(ranks[-1].end)
        supervisor = _core.Supervisor(job.rules(), time.monotonic())
        while True:
            now = time.monotonic()
            for rank in ranks:
                rank.listen(supervisor)
            if (results := supervisor.results(now)) is not None:
                return results
            wait([rank.output for rank in ranks if rank.output_is_open], _core.POLL_SECONDS)


def main() -> None:
    """Reads the job from the file descriptor in argv, and appends the outcome to that file."""
    with open(int(sys.argv[1]), "r+b") as file:
        file.seek(0)
        job = pickle.load(file)
        importlib.import_module(job.shared_module)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
        file.seek(0, os.SEEK_END)
        try:
            pickle.dump(_run(job), file)
        except RankFailure as failure:
            pickle.dump(failure, file)
    # Unloading torch would take a second.
    os._exit(0)
