"""Every case is a new process, since LibTorch parses its allocator settings once."""

import itertools
import os
import subprocess

import pytest

CUDA, HIP, GENERIC = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"
EXPANDABLE, ROUNDUP = "expandable_segments:True", "roundup_power2_divisions:4"
SPLIT = "max_split_size_mb:128"


def environment(variables):
    return {k: v for k, v in os.environ.items() if k not in (CUDA, HIP, GENERIC)} | variables


def doctor(variables, *arguments):
    done = subprocess.run(
        ["token-xray", "doctor", *arguments],
        env=environment(variables),
        capture_output=True,
        text=True,
    )
    fields, label = {}, ""
    for line in filter(None, done.stdout.splitlines()):
        label = line[:15].strip() or label
        fields.setdefault(label, []).append(line[15:])
    return done, fields


def after_following(variables, fields):
    """The variables that a shell holds once it has run the advice."""
    script = "\n".join([*fields["what to set"][:-1], "env -0"])
    listing = subprocess.check_output(["sh", "-c", script], env=environment(variables), text=True)
    pairs = (entry.split("=", 1) for entry in listing.split("\0") if entry)
    return {name: value for name, value in pairs if name in (CUDA, HIP, GENERIC)}


@pytest.mark.parametrize(
    "states", [s for s in itertools.product([None, "", "set"], repeat=3) if s[1] != ""], ids=str
)
def test_the_real_parser_takes_the_first_variable_that_is_set(states):
    variables = {
        name: state and f"max_split_size_mb:{100 + i}"
        for i, (name, state) in enumerate(zip((CUDA, HIP, GENERIC), states, strict=True))
        if state is not None
    }
    winner = next(iter(variables), None)
    done, fields = doctor(variables)
    assert fields["parser"] == [f'took "{variables.get(winner, "")}"']
    assert fields["obeys"] == [winner or "no variable: the defaults hold"]
    assert done.returncode == any(value for name, value in variables.items() if name != winner)


@pytest.mark.parametrize(
    ("given", "arguments", "problem", "advised"),
    [
        ({}, [], None, {GENERIC: EXPANDABLE}),
        ({CUDA: SPLIT}, [], None, {CUDA: f"{SPLIT},{EXPANDABLE}"}),
        ({CUDA: SPLIT, GENERIC: EXPANDABLE}, [], "not merged", {CUDA: f"{SPLIT},{EXPANDABLE}"}),
        ({GENERIC: "expandable_segments:true"}, [], "'True' or 'False'", {GENERIC: EXPANDABLE}),
        ({GENERIC: "max_split_size_mb=128"}, [], "key:value", {GENERIC: f"{SPLIT},{EXPANDABLE}"}),
        ({GENERIC: "max_split_size_mb:5"}, [], "too small", {GENERIC: EXPANDABLE}),
        ({GENERIC: "max_split_size_mb:big"}, [], "cannot parse", {GENERIC: EXPANDABLE}),
        ({GENERIC: "expandable_segment:True"}, [], "no option", {GENERIC: EXPANDABLE}),
        ({GENERIC: f'"{EXPANDABLE}"'}, [], "no option", {GENERIC: EXPANDABLE}),
        ({GENERIC: SPLIT}, ["--torch", "2.9.1"], "2.9 does not", {CUDA: f"{SPLIT},{EXPANDABLE}"}),
        ({CUDA: EXPANDABLE}, ["--platform", "wsl"], "not supported", {CUDA: ROUNDUP}),
        (
            {CUDA: " roundup_power2_divisions:[256:1, >:8], backend:native\r"},
            [],
            None,
            {CUDA: f"roundup_power2_divisions:[256:1,>:8],backend:native,{EXPANDABLE}"},
        ),
        ({CUDA: "backend:it's$HOME"}, [], None, {CUDA: f"backend:it's$HOME,{EXPANDABLE}"}),
    ],
)
def test_following_the_advice_leaves_nothing_to_advise(given, arguments, problem, advised):
    arguments = arguments if "--platform" in arguments else [*arguments, "--platform", "linux"]
    done, fields = doctor(given, *arguments)
    assert done.returncode == (problem is not None), done.stdout + done.stderr
    if problem:
        assert fields["takes effect"][0] == "no"
        assert problem in fields["takes effect"][1]
    assert after_following(given, fields) == advised

    done, fields = doctor(advised, *arguments)
    assert (done.returncode, fields["what to set"][0]) == (0, "nothing")
    assert fields["takes effect"] == ["yes"]


def test_prints_the_versions():
    version = subprocess.check_output(["token-xray", "--version"], text=True).split()[1]
    _, fields = doctor({})
    assert fields["token-xray"] == [version]
    assert fields["LibTorch"][0].startswith("2.")


@pytest.mark.parametrize("option", ["--torch", "--platform", "--gpu"])
def test_refuses_an_unknown_value(option):
    done, _ = doctor({}, option, "newest")
    assert (done.returncode, done.stdout) == (2, "")
    assert '"newest"' in done.stderr
