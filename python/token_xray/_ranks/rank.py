"""What happens in a rank of xray_ddp."""

import ctypes
import faulthandler
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from datetime import timedelta
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from multiprocessing.connection import Connection
from typing import Any

import torch.distributed as dist

from token_xray import _core
from token_xray._ranks.launch import IN_RANK, Job
from token_xray._ranks.rank_states import POLL_SECONDS, State, collective_calls

_PR_SET_PDEATHSIG = 1


class _LaunchersModules:
    """The last resort of an import: the file that the launcher has that module from."""

    def __init__(self, files: dict[str, str | None]) -> None:
        self._files = files

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name not in self._files:
            return None
        file = self._files[name]
        if file is not None:
            return spec_from_file_location(name, file)
        is_package = any(other.startswith(name + ".") for other in self._files)
        return ModuleSpec(name, None, is_package=True) if is_package else None


def die_with(parent: int) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)
    os.setpgid(0, 0)


def _join(job: Job, index: int, store: int) -> None:
    """Sets the process up as torchrun and init_process_group would."""
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK", IN_RANK), str(index)))
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(job.world)))
    addresses = dist.FileStore(f"/proc/self/fd/{store}", -1)
    # Longer than the crew waits, since it knows better which rank is to blame.
    patience = timedelta(seconds=2 * (_core.STARTUP_SECONDS + job.timeout))
    dist.init_process_group("gloo", None, patience, job.world, index, addresses)


def _report_calls(news: Connection, done: threading.Event) -> None:
    """Lets the crew tell who waits for whom."""
    reported = 0
    while not done.wait(POLL_SECONDS):
        if (calls := collective_calls()) != reported:
            reported = calls
            news.send(State("running", calls))


def serve(job: Job, index: int, store: int, news: Connection, output: int) -> None:
    for stream in (1, 2):
        os.dup2(output, stream)
    faulthandler.enable()
    sys.argv[:] = job.arguments
    sys.meta_path.append(_LaunchersModules(job.module_files))
    done = threading.Event()
    heartbeat = threading.Thread(target=_report_calls, args=(news, done))
    try:
        _join(job, index, store)
        function = pickle.loads(job.pickled_function)
        news.send(State("running"))
        heartbeat.start()
        result = function()
        state = State("finished", collective_calls(), result)
    except BaseException as error:
        traceback.print_exc()
        state = State.of(error)
    done.set()
    if heartbeat.is_alive():
        heartbeat.join()
    news.send(state)
    # Slower ranks may still use the connections. Closing them then frees any that wait in vain.
    time.sleep(_core.GRACE_SECONDS)
