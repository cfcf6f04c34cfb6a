import os
import time
from pathlib import Path

import pytest

_MARK = "TOKEN_XRAY_TEST_MARK"


class Family:
    """The processes that inherited this environment, wherever they are in the process tree."""

    def __init__(self, folder):
        self.folder = folder

    def members(self):
        found = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            try:
                if f"{_MARK}={self.folder}\0".encode() in path.read_bytes():
                    found.append(int(path.parent.name))
            except OSError:
                continue
        return found

    def listening(self):
        """The addresses of their listening sockets, as /proc/net/tcp writes them."""
        own = set()
        for pid in self.members():
            own |= {os.path.realpath(fd).split("/")[-1] for fd in Path(f"/proc/{pid}/fd").iterdir()}
        tables = [path.read_text() for path in Path("/proc/net").glob("tcp*")]
        rows = [line.split() for table in tables for line in table.splitlines()[1:]]
        return [r[1].split(":")[0] for r in rows if r[3] == "0A" and f"socket:[{r[9]}]" in own]

    def wait_until(self, condition):
        deadline = time.monotonic() + 300
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.2)

    def assert_leaves_nothing(self):
        self.wait_until(lambda: not self.members())
        # torch makes an empty cache folder of its own when it is imported.
        assert [p for p in self.folder.iterdir() if not p.name.startswith("torchinductor_")] == []


@pytest.fixture
def family(tmp_path, monkeypatch):
    family = Family(tmp_path / "temporary")
    family.folder.mkdir()
    for name in (_MARK, "TMPDIR"):
        monkeypatch.setenv(name, str(family.folder))
    return family
