"""`token-xray --python` and `python -m token_xray`."""

import json
import os
import re
import shutil
import subprocess
import sys
import venv

import pytest
from token_xray import xray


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
    result = module("report", "--json", "--only", "accelerate-mean-loss")
    panels = json.loads(result.stdout)["aggregation"]["panels"]
    assert [(panel["kind"], panel["verdict"]) for panel in panels] == [("real", "fail")]
    assert result.returncode == 0


def test_the_module_refuses_bad_input_before_it_runs_anything(tmp_path):
    for arguments in (["report", "--only", "nothing"], ["export", tmp_path / "no/out.json"]):
        result = module(*arguments)
        assert result.returncode == 2
        assert result.stderr.startswith("token-xray: ")


def test_without_an_interpreter_one_line_says_how_to_include_the_trainers():
    result = run("token-xray", "report", "--only", "mean-of-means")
    assert sum("--python" in line for line in result.stderr.splitlines()) == 1


def test_a_missing_interpreter_is_refused_before_any_scenario_runs(tmp_path):
    result = run("token-xray", "export", tmp_path / "out.json", "--python", tmp_path / "python")
    assert result.returncode == 2
    assert len(result.stderr.splitlines()) == 1
    assert not (tmp_path / "out.json").exists()


def test_panels_of_both_languages_are_merged_with_their_versions(bare_python):
    only = "[ms][ef][at][n-][-p][oa][fd][-d][me][ed]*"  # mean-of-means and sft-padded
    result = run("token-xray", "report", "--json", "--only", only, "--python", bare_python)
    export = json.loads(result.stdout)
    verdicts = {panel["id"]: panel["verdict"] for panel in export["aggregation"]["panels"]}
    assert verdicts == {"mean-of-means": "fail", "sft-padded": "skipped"}
    assert {"libtorch", "python", "token-xray"} <= set(export["versions"])


@pytest.mark.parametrize("scenario", ["mean-of-means", "counted-before-shift"])
def test_python_and_cpp_agree_on_the_same_loop(scenario, collate, mean_of_means):
    def count_before_shift(model, sequences):
        for i in range(0, 8, 2):
            model(**collate(sequences[i : i + 2]), num_items_in_batch=56).loss.backward()

    def without_gap(text):
        """transformers rounds to float32, where the C++ probe keeps float64."""
        return re.sub(r"(within \d\S*|exactly)\.$", "", text)

    printed = run("token-xray", "report", "--json", "--only", scenario).stdout
    (cpp,) = json.loads(printed)["aggregation"]["panels"]
    report = xray(
        mean_of_means if scenario == "mean-of-means" else count_before_shift, cpp["lengths"]
    )
    verdict = report.check_token_mean()
    assert report.normalized == [pytest.approx(row, rel=1e-6) for row in cpp["measured"]]
    assert report.split == cpp["split"]
    assert verdict.max_deviation == pytest.approx(cpp["maxDeviation"], abs=1e-6)
    assert [(c.id, without_gap(c.text), c.fix) for c in verdict.causes] == [
        (c["id"], without_gap(c["text"]), c["fix"]) for c in cpp["causes"]
    ]
