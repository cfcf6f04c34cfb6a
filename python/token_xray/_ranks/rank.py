"""What happens in a rank that run_on_ranks has started."""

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

import torch.distributed as dist

from token_xray import _core
from token_xray._ranks.launch import IN_RANK, Job
from token_xray._ranks.rank_states import collective_calls, state_after

_PR_SET_PDEATHSIG = 1


class _LaunchersModules:
    """Finds a module that is not on sys.path, in the file that the launcher imported it from."""

    def __init__(self, files: dict[str, str | None]) -> None:
        self._files = files

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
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
    timeout = timedelta(seconds=job.rules().outer_timeout())
    dist.init_process_group("gloo", None, timeout, job.world, index, addresses)


def _report_calls(pipe: Connection, done: threading.Event) -> None:
    """Lets the supervisor tell who waits for whom."""
    reported = 0
    while not done.wait(_core.POLL_SECONDS):
        if (calls := collective_calls()) != reported:
            reported = calls
            pipe.send_bytes(_core.RankState(_core.Phase.running, calls).packed())


def serve(job: Job, index: int, store: int, pipe: Connection, output: int) -> None:
    for stream in (1, 2):
        os.dup2(output, stream)
    faulthandler.enable()
    sys.argv[:] = job.arguments
    sys.meta_path.append(_LaunchersModules(job.module_files))
    done = threading.Event()
    reporter = threading.Thread(target=_report_calls, args=(pipe, done))
    try:
        _join(job, index, store)
        function = pickle.loads(job.pickled_function)
        pipe.send_bytes(_core.RankState(_core.Phase.running).packed())
        reporter.start()
        result = function()
        state = _core.RankState(_core.Phase.finished, collective_calls(), result)
    except BaseException as error:
        traceback.print_exc()
        state = state_after(error)
    done.set()
    if reporter.is_alive():
        reporter.join()
    pipe.send_bytes(state.packed())
    # Slower ranks may still use the connections. Closing them then frees any that wait in vain.
    time.sleep(_core.GRACE_SECONDS)
