"""The three ways to use the project from CMake. Users' projects are built with GCC."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
JOBS = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", "2")


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def configure(source, build, *options):
    run("cmake", "-S", source, "-B", build, "-GNinja", "-DCMAKE_CXX_COMPILER=g++", *options)


def project_that(folder, lines):
    """The examples, with other lines in place of find_package."""
    shutil.copytree(ROOT / "examples", folder)
    lists = folder / "CMakeLists.txt"
    lists.write_text(lists.read_text().replace("find_package(TokenXray REQUIRED)", lines))
    configure(folder, folder / "build")
    targets = run("ninja", "-C", folder / "build", "-t", "targets", "all")
    assert "token_xray_core" in targets
    assert "xray_tests" not in targets
    assert "token-xray-bench" not in targets
    return folder / "build"


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    run(ROOT / "tools/dev", "install", "first place", cwd=folder)
    return (folder / "first place").rename(folder / "moved")


def test_the_installed_command_runs_anywhere(prefix, tmp_path):
    printed = run(prefix / "bin/token-xray", "report", "--only", "packed", cwd=tmp_path, env={})
    assert "pass" in printed


def test_the_examples_build_against_the_installed_package(prefix, tmp_path):
    configure(ROOT / "examples", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("ninja", "-C", tmp_path, "-j", JOBS)
    run("ctest", "--test-dir", tmp_path, "--output-on-failure")
    failed = subprocess.run([tmp_path / "first_test"], capture_output=True, text=True)
    assert failed.returncode == 1
    shown = re.search(r"```text\n(Expected: .*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    rounding = r"within \de-1\d|exactly"
    assert re.sub(rounding, "", shown) in re.sub(rounding, "", failed.stdout)


def test_add_subdirectory_leaves_out_our_tests(tmp_path):
    project_that(tmp_path / "user", f'add_subdirectory("{ROOT}" token_xray)')


def test_fetch_content_builds_from_a_git_url(tmp_path):
    origin = tmp_path / "origin"
    shutil.copytree(ROOT, origin, ignore=shutil.ignore_patterns(".*", "build"))
    git = ["git", "-C", origin, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    run(*git, "init", "--initial-branch=main")
    run(*git, "add", ".")
    run(*git, "commit", "--message=Copy")
    build = project_that(
        tmp_path / "user",
        f"""include(FetchContent)
        FetchContent_Declare(TokenXray GIT_REPOSITORY {origin.as_uri()} GIT_TAG main)
        FetchContent_MakeAvailable(TokenXray)""",
    )
    run("ninja", "-C", build, "-j", JOBS, "trainer_test")
    run(build / "trainer_test")
