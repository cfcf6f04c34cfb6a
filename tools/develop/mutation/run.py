"""Plants each fault of faults.toml in a copy of the project, and checks that a test fails."""

import argparse
import fnmatch
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import tomllib

ROOT = Path(__file__).resolve().parents[3]
# A fault that makes a test hang is caught too.
SECONDS_PER_SUITE = 600


@dataclass(frozen=True)
class Fault:
    file: str
    what: str
    old: str
    new: str
    # Folders of C++ tests, and files of Python tests. The cheapest comes first.
    suites: list[str]

    def planted_in(self, source: str) -> str:
        if (count := source.count(self.old)) != 1:
            raise ValueError(f"{self.file} has {self.old!r} {count} times, but must have it once.")
        return source.replace(self.old, self.new)


def listed_faults() -> list[Fault]:
    files = tomllib.loads(Path(__file__).with_name("faults.toml").read_text())
    return [
        Fault(file, what, old, new, entry["suites"])
        for file, entry in files.items()
        for what, old, new in entry["faults"]
    ]


def copy_project(copy: Path) -> None:
    """Keeps the copy's build folder and the files' times, so that a second run rebuilds little."""
    for entry in copy.glob("*"):
        if entry.name != "build":
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build"), dirs_exist_ok=True)
    # A run that was killed has left an object with a fault in it.
    for fault in listed_faults():
        (copy / fault.file).touch()


def passes(copy: Path, suite: str) -> bool:
    dev = copy / "tools/dev"
    # A fault may leave a variable unused. One that does not compile proves nothing, and raises.
    lenient = os.environ | {"CCC_OVERRIDE_OPTIONS": "#x-Werror"}
    in_python = suite.startswith("tests/")
    subprocess.run(
        [dev, "build", "_core" if in_python else f"{suite}_tests"], check=True, env=lenient
    )
    test = (
        ["python", "-B", "-m", "pytest", "-x", suite]
        if in_python
        else ["ctest", "--preset", "dev", "-R", f"^{suite}$"]
    )
    with (
        open(copy / "build/suite.log", "w") as log,
        subprocess.Popen(
            [dev, "env", *test],
            cwd=copy,
            env=os.environ | {"GTEST_FAIL_FAST": "1"},
            stdout=log,
            stderr=log,
            start_new_session=True,
        ) as process,
    ):
        try:
            return process.wait(SECONDS_PER_SUITE) == 0
        except subprocess.TimeoutExpired:
            return False
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)


def catcher(copy: Path, fault: Fault) -> str | None:
    path = copy / fault.file
    source = path.read_text()
    path.write_text(fault.planted_in(source))
    try:
        return next((suite for suite in fault.suites if not passes(copy, suite)), None)
    finally:
        path.write_text(source)


def main() -> int:
    parser = argparse.ArgumentParser("tools/dev mutate", description=__doc__)
    parser.add_argument("globs", nargs="*", default=["*"], help="matched against FILE: FAULT")
    globs = parser.parse_args().globs
    faults = [
        fault
        for fault in listed_faults()
        if any(fnmatch.fnmatch(f"{fault.file}: {fault.what}", glob) for glob in globs)
    ]
    if not faults:
        parser.error(f"no fault matches {' '.join(globs)}")
    copy = ROOT / "build/mutation"
    copy_project(copy)

    # Only a suite that passes without the fault has caught it.
    sound: set[str] = set()
    missed = 0
    for fault in faults:
        suite = catcher(copy, fault)
        if suite is not None and suite not in sound:
            if not passes(copy, suite):
                parser.exit(2, f"{suite} fails without any fault: see {copy}/build/suite.log\n")
            sound.add(suite)
        missed += suite is None
        print(
            f"{fault.file}: {fault.what}: {f'caught by {suite}' if suite else 'MISSED'}", flush=True
        )
    print(f"{len(faults) - missed} of {len(faults)} faults were caught.")
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
