"""`token-xray report` and `export`, run from another folder."""

import json
import os
import pty
import subprocess

import pytest


@pytest.fixture
def run(tmp_path):
    def call(*arguments):
        command = ["token-xray", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)

    return call


def on_a_terminal(**environment):
    ours, theirs = pty.openpty()
    inherited = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
    command = ["token-xray", "report", "--only", "mean-of-*"]
    subprocess.run(command, stdout=theirs, env=inherited | {"TERM": "xterm"} | environment)
    printed = os.read(ours, 1 << 16).decode()
    os.close(ours)
    os.close(theirs)
    return printed


def test_the_table_names_each_verdict_and_cause(run):
    done = run("report")
    assert done.returncode == 0, done.stdout + done.stderr
    rows = {line.split()[0]: line.split() for line in done.stdout.splitlines() if line}
    assert rows["accumulation"][1:3] == ["reference", "pass"]
    assert rows["mean-of-means"][1:] == [
        "emulation",
        "fail",
        "0.86/N",
        "to",
        "1.33/N",
        "microbatch-mean",
    ]
    assert "\x1b" not in done.stdout
    assert "--python" in done.stderr


def test_colour_is_for_terminals_only():
    assert "\x1b[" in on_a_terminal()
    assert "\x1b" not in on_a_terminal(NO_COLOR="1")


def test_an_export_has_the_same_bytes_each_time(run, tmp_path):
    assert run("export", "out.json").returncode == 0
    written = (tmp_path / "out.json").read_text()
    assert written == run("report", "--json").stdout
    export = json.loads(written)
    assert export["schemaVersion"] == 1
    panels = {panel["id"]: panel for panel in export["aggregation"]["panels"]}
    assert panels["accumulation"]["maxDeviation"] < 1e-9
    assert panels["mean-of-means"]["maxDeviation"] == pytest.approx(48 / (4 * 9) - 1)
    assert panels["mean-of-means"]["minCos"] == pytest.approx(1)
    assert panels["double-shift"]["minCos"] < 0.5


def test_one_scenario_is_explained(run):
    printed = run("report", "--only", "pad-is-eos").stdout
    assert "Cause: each sequence's last target got no weight" in printed
    assert "accumulation" not in printed


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "report"),
        (["reprot"], "reprot"),
        (["report", "--only", "nothing*"], "nothing*"),
        (["export"], "OUT.json"),
        (["export", "absent/out.json"], "cannot write absent/out.json"),
        (["export", "."], "directory"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(run, tmp_path, arguments, words):
    done = run(*arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_failed_export_keeps_the_old_file(run, tmp_path):
    (tmp_path / "out.json").write_text("old")
    assert run("export", "out.json", "--only", "nothing").returncode == 2
    assert (tmp_path / "out.json").read_text() == "old"


def test_help_and_version(run):
    listed = run("--help")
    assert listed.returncode == 0
    for command in ["report", "export", "legacy-ga", "page", "plan", "read", "memory", "doctor"]:
        assert f"  {command} " in listed.stdout
        assert run(command, "--help").returncode == 0
    assert run("--version").stdout.startswith("token-xray 0.")
