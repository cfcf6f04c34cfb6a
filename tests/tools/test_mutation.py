"""The mutation run is not part of CI, so its list of faults is kept true here."""

import runpy
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def test_every_fault_can_be_planted():
    faults = runpy.run_path(str(ROOT / "tools/develop/mutation/run.py"))["listed_faults"]()
    assert len(faults) >= 60
    for fault in faults:
        source = (ROOT / fault.file).read_text()
        assert fault.planted_in(source) != source
        for suite in fault.suites:
            assert (ROOT / "tests" / suite.removeprefix("tests/")).exists()
