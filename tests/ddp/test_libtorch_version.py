"""CMake refuses a LibTorch that the code for ranks was not written for."""

import subprocess
from pathlib import Path

import pytest

PROJECT = """
cmake_minimum_required(VERSION 3.25)
project(Check LANGUAGES NONE)
# The lines after the check need a compiler, so the first of them ends the run.
macro(add_library)
  message(FATAL_ERROR "past the check")
endmacro()
include("{}")
"""


@pytest.mark.parametrize(
    ("version", "untested", "words"),
    [
        ("2.14.0", "OFF", "past the check"),
        ("2.13.1", "ON", "past the check"),
        ("2.13.1", "OFF", "holds 2.13.1. Point CMAKE_PREFIX_PATH at 2.14"),
        ("2.140.0", "OFF", "needs LibTorch 2.14"),
    ],
)
def test_the_release_is_checked_at_configure_time(tmp_path, version, untested, words):
    script = Path(__file__).parents[2] / "cmake/libtorch.cmake"
    (tmp_path / "CMakeLists.txt").write_text(PROJECT.format(script))
    (tmp_path / "TorchConfig.cmake").touch()
    (tmp_path / "TorchConfigVersion.cmake").write_text(f"set(PACKAGE_VERSION {version})")
    options = [f"-DTorch_DIR={tmp_path}", f"-DTOKEN_XRAY_UNTESTED_LIBTORCH={untested}"]
    command = ["cmake", "-G", "Ninja", "-S", tmp_path, "-B", tmp_path / "build", *options]
    errors = subprocess.run(command, capture_output=True, text=True).stderr
    assert words in " ".join(errors.split())
