"""The process that forks the ranks and watches them.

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
from typing import IO, Any

from token_xray import _core
from token_xray._ranks.launch import Job
from token_xray._ranks.rank import die_with, serve
from token_xray._ranks.rank_states import POLL_SECONDS, RankFailure, State, all_finished


class _Rank:
    def __init__(self, job: Job, index: int, store: IO[bytes]) -> None:
        self.state = State("starting")
        self.news, theirs = multiprocessing.Pipe(duplex=False)
        self.output, printed = os.pipe()
        os.set_blocking(self.output, False)
        crew = os.getpid()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                die_with(crew)
                serve(job, index, store.fileno(), theirs, printed)
            finally:
                os._exit(0)
        theirs.close()
        os.close(printed)

    def listen(self) -> None:
        # Asked first, so that all which the rank wrote before it ended is read below.
        ended = self._change(os.WEXITED)
        output = self.state.output
        with suppress(EOFError, OSError):
            while self.news.poll():
                self.state = self.news.recv()
        with suppress(BlockingIOError):
            output += os.read(self.output, 1 << 20)
        self.state.output = output[-_core.OUTPUT_BYTES :]
        if ended and self.state.phase in ("starting", "running"):
            code = ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
            self.state.detail = _core.how_it_ended(code, self.state.phase == "running")
            self.state.phase = "died"

    def note_if_stopped(self) -> None:
        if self.state.phase == "running" and self._change(os.WSTOPPED):
            self.state.phase = "stopped"

    def end(self) -> None:
        """Kills the rank and what it started."""
        for kill in (os.kill, os.killpg):
            with suppress(ProcessLookupError):
                kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)

    def _change(self, kind: int) -> Any:
        """Looks without reaping, so that the id stays the rank's own until `end`."""
        return os.waitid(os.P_PID, self.pid, kind | os.WNOHANG | os.WNOWAIT)


def _supervise(job: Job, ranks: list[_Rank]) -> list[str]:
    started, allowed, since = False, max(job.timeout, _core.STARTUP_SECONDS), time.monotonic()
    while True:
        late = time.monotonic() - since > allowed
        for rank in ranks:
            rank.listen()
            if late:
                rank.note_if_stopped()
        states = [rank.state for rank in ranks]
        if not started and all(state.phase != "starting" for state in states):
            started, allowed, since, late = True, job.timeout, time.monotonic(), False
        if all_finished(job.operation, states, allowed if late else None):
            return [state.detail for state in states]
        wait([rank.output for rank in ranks if rank.state.phase == "running"], POLL_SECONDS)


def _run(job: Job) -> list[str] | RankFailure:
    with ExitStack() as stack:
        store = stack.enter_context(tempfile.TemporaryFile())
        ranks = []
        for index in range(job.world):
            ranks.append(_Rank(job, index, store))
            stack.callback(ranks[-1].end)
        try:
            return _supervise(job, ranks)
        except RankFailure as failure:
            return failure


def main() -> None:
    with open(int(sys.argv[1]), "r+b") as letter:
        letter.seek(0)
        job = pickle.load(letter)
        importlib.import_module(job.shared_module)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
        outcome = _run(job)
        letter.seek(0, os.SEEK_END)
        pickle.dump(outcome, letter)
    # Unloading torch would take a second.
    os._exit(0)
