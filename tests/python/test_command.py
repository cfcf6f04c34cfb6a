"""`token-xray --python` and `python -m token_xray`."""

import json
import os
import shutil
import subprocess
import sys
import venv

import pytest


def run(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(arguments, capture_output=True, text=True, env=environment)


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """An interpreter with neither torch nor token_xray."""
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    return folder / "bin/python"


def test_a_missing_library_is_skipped_and_never_passed(bare_python, tmp_path):
    result = run("token-xray", "legacy-ga", tmp_path / "out.json", "--python", bare_python)
    (panel,) = json.loads((tmp_path / "out.json").read_text())["aggregation"]["panels"]
    assert panel["verdict"] == "skipped"
    assert "torch is not installed" in result.stdout
    assert "[1/1] trainer-accumulation" in result.stderr
    assert result.returncode == 2


def test_says_how_to_install_the_package_where_it_cannot_be_borrowed(bare_python, tmp_path):
    command = shutil.copy(shutil.which("token-xray"), tmp_path)
    result = run(command, "legacy-ga", tmp_path / "out.json", "--python", bare_python)
    assert result.returncode == 2
    assert f"{bare_python} -m pip install" in result.stderr


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (None, "no program that can be run"),
        ("#!/bin/sh\nkill -SEGV $$", "crashed with signal 11"),
        ("#!/bin/sh\necho its own words >&2; exit 3", "its own words"),
        ("#!/bin/sh\necho hello", "gave no panels"),
        ("#!/no/such/interpreter", "cannot start"),
    ],
)
def test_a_broken_interpreter_is_named_and_nothing_is_written(script, words, tmp_path):
    python = tmp_path / "my python"
    if script:
        python.write_text(script)
        python.chmod(0o755)
    result = run("token-xray", "legacy-ga", tmp_path / "out.json", "--python", python)
    assert result.returncode == 2
    assert words in result.stderr
    assert str(python) in result.stderr
    assert not (tmp_path / "out.json").exists()


def module(*arguments):
    command = [sys.executable, "-m", "token_xray", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_module_prints_json_alone_on_stdout():
    result = module("report", "--json", "--only", "accelerate-*")
    panels = json.loads(result.stdout)["aggregation"]["panels"]
    assert [(panel["kind"], panel["verdict"]) for panel in panels] == [
        ("real", "pass"),
        ("real", "fail"),
    ]
    assert result.returncode == 0


def test_the_module_refuses_bad_input_before_it_runs_anything(tmp_path):
    for arguments in (["report", "--only", "nothing"], ["export", tmp_path / "no/out.json"]):
        result = module(*arguments)
        assert result.returncode == 2
        assert result.stderr.startswith("token-xray: ")
