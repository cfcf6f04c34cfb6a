"""The lint of includes fails each kind of include that the folders' order forbids."""

import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
violations = runpy.run_path(str(ROOT / "tools/develop/check_includes.py"))["violations"]


def test_the_project_keeps_the_order():
    assert list(violations(ROOT)) == []


@pytest.mark.parametrize(
    ("path", "header", "fails"),
    [
        ("xray/verdict/a.cpp", '"xray/report/reading.hpp"', False),
        ("xray/report/a.cpp", '"xray/verdict/message.hpp"', True),
        ("xray/report/a.cpp", '"token_xray/updates.hpp"', True),
        ("intended/a.cpp", '"xray/support/format.hpp"', True),
        ("xray/trial/a.cpp", "<torch/torch.h>", True),
        ("probe_model/a.cpp", "<torch/torch.h>", False),
        ("xray/unlisted/a.cpp", "<vector>", True),
    ],
)
def test_an_include_against_the_order_fails(path, header, fails, tmp_path):
    for name, text in ((path, f"#include {header}\n"), ("xray/include/token_xray/updates.hpp", "")):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert bool(list(violations(tmp_path))) == fails
