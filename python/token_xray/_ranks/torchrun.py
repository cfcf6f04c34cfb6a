"""The unmodified torchrun on one machine, listening on loopback only and leaving no files."""

import os
import socket
import sys
import tempfile
from collections.abc import Sequence

from token_xray._ranks.launch import end_of, started, wait_at_most


def torchrun(world: int, command: Sequence[str], timeout: float) -> str:
    """What the ranks printed on stdout. If one fails, raises with the end of stderr."""
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
        arguments = [f"--nproc-per-node={world}", "--no-python", *command]
        with started(__name__, arguments, stdout=out, stderr=errors) as process:
            wait_at_most(process, timeout)
        if process.returncode != 0:
            raise RuntimeError("torchrun failed:\n" + end_of(errors).decode(errors="replace"))
        out.seek(0)
        return out.read().decode()


def main() -> None:
    from torch.distributed import TCPStore, run

    host = "127.0.0.1"
    listener = socket.create_server((host, 0))
    port = listener.getsockname()[1]
    # torchrun's own store would listen on every interface. It shares this one, on the same port.
    store = TCPStore(
        host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TMPDIR"] = tempfile.tempdir = folder
        run.main([f"--master-addr={host}", f"--master-port={store.port}", *sys.argv[1:]])
