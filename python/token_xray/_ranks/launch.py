"""Starts Python processes that end with their launcher, and runs a function on ranks."""

import io
import marshal
import os
import pickle
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import CodeType
from typing import IO, Any

from token_xray import _core
from token_xray._ranks.rank_states import RankFailure

# Set in every rank, and in whatever it starts.
IN_RANK = "TOKEN_XRAY_PYTHON_RANK"
_OF_ANOTHER_JOB = ("MASTER_", "TORCHELASTIC_")
_ENDING_SECONDS = 10

# The launcher holds the other end of stdin, which therefore closes however the launcher ends.
_PROGRAM = """
import importlib, os, signal, sys, threading
def end_with_launcher():
    os.read(launcher, 1)
    os.kill(os.getpid(), signal.SIGTERM)
launcher = os.dup(0)
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
threading.Thread(target=end_with_launcher, daemon=True).start()
sys.path[:] = sys.argv.pop(1).split(os.pathsep)
importlib.import_module(sys.argv.pop(1)).main()
"""


@dataclass
class Job:
    operation: str
    world: int
    timeout: float
    pickled_function: bytes
    # The launcher's modules, some of which a test runner has imported from outside sys.path.
    module_files: dict[str, str | None]
    arguments: list[str]
    # The supervisor imports this module once, before it forks the ranks.
    shared_module: str

    def rules(self) -> _core.RunRules:
        return _core.run_rules(self.operation, self.world, self.timeout)


@contextmanager
def started(module: str, arguments: list[str], **streams: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Runs `module.main()` in a new interpreter, which gets SIGTERM once the block is left."""
    environment = {n: v for n, v in os.environ.items() if not n.startswith(_OF_ANOTHER_JOB)}
    process = subprocess.Popen(
        [
            sys.executable,
            "-u",
            "-c",
            _PROGRAM,
            os.pathsep.join(map(str, sys.path)),
            module,
            *arguments,
        ],
        stdin=subprocess.PIPE,
        env={"OMP_NUM_THREADS": "1", **environment, "GLOO_SOCKET_IFNAME": "lo"},
        start_new_session=True,
        **streams,
    )
    with process:
        try:
            yield process
        finally:
            process.terminate()
            wait_at_most(process, _ENDING_SECONDS)
            process.kill()


def wait_at_most(process: subprocess.Popen[bytes], seconds: float) -> None:
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)


def end_of(file: IO[bytes]) -> bytes:
    size = os.fstat(file.fileno()).st_size
    return os.pread(file.fileno(), _core.OUTPUT_BYTES, max(0, size - _core.OUTPUT_BYTES))


def _pickled(operation: str, function: Callable[[], str]) -> bytes:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]  # cloudpickle has no types.
        def reducer_override(self, value: object) -> object:
            # cloudpickle may drop the file's name, which a rank's traceback needs.
            if isinstance(value, CodeType):
                return marshal.loads, (marshal.dumps(value),)
            return super().reducer_override(value)

    try:
        pickled = io.BytesIO()
        Pickler(pickled).dump(function)
        return pickled.getvalue()
    except Exception as error:
        raise TypeError(
            f"{operation}: the step cannot be sent to another process ({error}). Create locks, "
            "open files and the like inside the step."
        ) from error


def _module_files() -> dict[str, str | None]:
    specs = {name: getattr(module, "__spec__", None) for name, module in list(sys.modules.items())}
    return {name: getattr(spec, "origin", None) for name, spec in specs.items()}


def run_on_ranks(
    operation: str,
    function: Callable[[], str],
    world: int,
    timeout: float = _core.DEFAULT_TIMEOUT,
    shared_module: str = "token_xray._trials.trial",
) -> list[str]:
    """Each rank's result. Raises ValueError before any process starts, or RankFailure."""
    __tracebackhide__ = True
    _core.require_world(operation, max(-(2**62), min(world, 2**62)))
    _core.require_timeout(operation, timeout)
    if platform.system() != "Linux":
        raise OSError(
            f"{operation}: starting ranks needs Linux. Elsewhere, call xray under torchrun."
        )
    if IN_RANK in os.environ:
        raise ValueError(
            f"{operation}: a rank cannot start ranks of its own. A rank imports the step's module, "
            'so make this call in a test, or under `if __name__ == "__main__":`.'
        )
    pickled = _pickled(operation, function)
    job = Job(operation, world, timeout, pickled, _module_files(), sys.argv, shared_module)
    # These files have no names, so nothing can leave them behind.
    with tempfile.TemporaryFile() as job_file, tempfile.TemporaryFile() as output:
        pickle.dump(job, job_file)
        job_file.flush()
        reply_at = job_file.tell()
        descriptor = job_file.fileno()
        streams = {"stdout": output, "stderr": output, "pass_fds": [descriptor]}
        with started("token_xray._ranks.supervisor", [str(descriptor)], **streams) as process:
            wait_at_most(process, job.rules().outer_timeout())
        if process.returncode != 0:
            supervisor = _core.Supervisor(job.rules(), now=0)
            supervisor.printed(0, end_of(output))
            supervisor.ended(0, process.returncode, " The process that starts all ranks failed.")
            supervisor.results(now=0)
        job_file.seek(reply_at)
        outcome: list[str] | RankFailure = pickle.load(job_file)
    if isinstance(outcome, RankFailure):
        raise outcome
    return outcome
