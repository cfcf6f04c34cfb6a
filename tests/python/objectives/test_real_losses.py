"""The presets against the unmodified loss code of several releases of TRL and verl.

Each release is installed without its dependencies, and runs in a process of its own.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
# What verl's loss code calls, beyond the development environment.
VERL_NEEDS = (
    *("tensordict==0.10.0", "pyvers==0.2.3", "orjson==3.13.0", "importlib_metadata==10.2.0"),
    *("zipp==4.1.2", "omegaconf==2.4.0", "codetiming==1.4.0"),
)
# Older releases of TRL import these for their vLLM client.
TRL_NEEDS = (
    "requests==2.34.2",
    "urllib3==2.8.1",
    "charset-normalizer==3.5.3",
    "certifi==2026.10.19.post1",
)


def releases(variable, default):
    return os.environ.get(variable, default).split()


def folder_with(*requirements):
    script = HERE.parents[2] / "tools/develop/side-packages"
    return subprocess.check_output([script, *requirements], text=True).strip()


def run(script, release, folders, tmp_path):
    path = os.pathsep.join([*folders, os.environ["PYTHONPATH"]])
    done = subprocess.run(
        [sys.executable, HERE / script, release],
        env=os.environ | {"PYTHONPATH": path},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert "settings agree" in done.stdout
    print(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("release", releases("VERL_RELEASES", "0.8.0 0.9.1"))
def test_verl(release, tmp_path):
    folders = [folder_with(f"verl=={release}"), folder_with(*VERL_NEEDS)]
    run("verl_losses.py", release, folders, tmp_path)


@pytest.mark.parametrize("release", releases("TRL_RELEASES", "1.9.0 1.20.0"))
def test_trl(release, tmp_path):
    run(
        "trl_losses.py",
        release,
        [folder_with(f"trl=={release}"), folder_with(*TRL_NEEDS)],
        tmp_path,
    )
