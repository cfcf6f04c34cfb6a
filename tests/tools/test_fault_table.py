import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def test_the_table_is_what_a_run_gives_and_has_no_miss():
    printed = subprocess.check_output(
        [sys.executable, ROOT / "tools/develop/faults/table.py"], text=True
    )
    assert printed == (ROOT / "docs/faults.md").read_text()
    assert printed.count(" | yes | `") == 34
