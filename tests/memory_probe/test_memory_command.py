import json
import subprocess

import pytest

VOCAB, HIDDEN, LAYERS = 512, 128, 4
# Embedding and head; per layer four attention matrices, three of twice the size, and two norms.
PARAMETERS = 2 * VOCAB * HIDDEN + LAYERS * (10 * HIDDEN**2 + 2 * HIDDEN) + HIDDEN


def memory(*arguments):
    return subprocess.run(["token-xray", "memory", *arguments], capture_output=True, text=True)


def lines_of(done):
    return {line["variant"]: line for line in map(json.loads, done.stdout.splitlines())}


@pytest.fixture(scope="module")
def variants():
    done = memory("--json")
    assert (done.returncode, done.stderr) == (0, "")
    return lines_of(done)


@pytest.mark.parametrize(
    ("variant", "expected"),
    [
        ("float32-adamw", (4, 4, 8)),
        ("bf16-autocast", (4, 4, 8)),
        ("bf16-weights", (2, 2, 4)),
        # Only the largest parameter's gradient is ever held.
        ("gradient-release", (4, 4 * VOCAB * HIDDEN / PARAMETERS, 8)),
    ],
)
def test_bytes_per_parameter_and_verdict(variants, variant, expected):
    line = variants[variant]
    assert (line["parameters"], line["verdict"], line["causes"]) == (PARAMETERS, "pass", [])
    for part, each in zip(("parameters", "gradients", "optimizer"), expected, strict=True):
        assert line["bytesPerParameter"][part] == pytest.approx(each)
        assert line["bytes"][part] == round(each * PARAMETERS)
    assert line["bytesPerParameter"]["peak"] > sum(expected)
    assert line["allocationsPerStep"] > 100


def test_release_and_half_weights_lower_the_peak(variants):
    peak = {name: line["bytes"]["peak"] for name, line in variants.items()}
    assert peak["bf16-weights"] < peak["gradient-release"] < peak["float32-adamw"]


def test_the_table_shows_that_release_fails_under_accumulation():
    done = memory("--microbatches", "2")
    rows = {line[:17].strip(): line[17:].split() for line in done.stdout.splitlines()}
    assert done.returncode == 1
    assert rows["token mean"] == ["pass", "pass", "pass", "fail"]
    assert rows["optimizer state"][2::3] == ["(8.00)", "(8.00)", "(4.00)", "(8.00)"]
    assert "Fix:" in done.stdout


def test_one_variant_alone_reads_the_same(variants):
    alone = lines_of(memory("--json", "--variant", "gradient-release"))
    assert alone == {"gradient-release": variants["gradient-release"]}


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("--variant fp8", "one of float32-adamw"),
        ("--rows 0", "--rows must be at least 1"),
        ("--length 1", "--length must be at least 2"),
        ("--rows 100000 --length 100000", "at most 16384 tokens"),
        ("--microbatches 3", "from 1 to 2"),
    ],
)
def test_refuses_bad_input(arguments, reason):
    done = memory(*arguments.split())
    assert (done.returncode, done.stdout) == (2, "")
    assert reason in done.stderr
