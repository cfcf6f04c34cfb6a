"""What `token-xray page` takes and refuses. tests/xray/saved has more kinds of damage."""

import json
import subprocess
from pathlib import Path

import jsonschema
import pytest

ROOT = Path(__file__).parents[3]
EXPORT = ROOT / "tests/data/export_v1.json"
SCHEMA = json.loads((ROOT / "docs/export.schema.json").read_text())


def refusal(source, out):
    done = subprocess.run(["token-xray", "page", source, out], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    return done.stderr


def test_exports_follow_the_schema_and_it_describes_every_member(real_export):
    for path in (EXPORT, real_export):
        export = json.loads(path.read_text())
        jsonschema.validate(export, SCHEMA)
        for section, name in [("aggregation", "weightPanel"), ("leak", "leakPanel")]:
            described = SCHEMA["$defs"]["panel"]["properties"] | SCHEMA["$defs"][name]["properties"]
            assert {key for panel in export[section]["panels"] for key in panel} <= set(described)


def test_the_largest_deviation_is_that_of_the_exported_weights(real_export):
    for panel in json.loads(real_export.read_text())["aggregation"]["panels"]:
        if panel["maxDeviation"] is None:
            continue
        scale = 1 if panel["scaleKnown"] else panel["scale"]
        rows = zip(panel["measured"], panel["intended"], strict=True)
        gaps = [abs(w - scale * want) for row in rows for w, want in zip(*row, strict=True)]
        assert panel["maxDeviation"] == pytest.approx(max(gaps), abs=1e-12), panel["id"]


@pytest.mark.parametrize(
    ("section", "member", "value"),
    [("aggregation", "kind", "mine"), ("aggregation", "measured", [1]), ("leak", "matrix", [[-1]])],
)
def test_the_schema_refuses_a_wrong_member(saved, section, member, value):
    export = saved("export_v1.json")
    export[section]["panels"][0][member] = value
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(export, SCHEMA)


def test_a_failing_assertion_saves_what_the_page_shows(show, tmp_path, monkeypatch):
    import token_xray

    monkeypatch.setenv("TOKEN_XRAY_REPORT_DIR", str(tmp_path / "kept"))
    report = token_xray.Report.load(ROOT / "tests/data/report_v1.json")
    with pytest.raises(AssertionError, match="Saved: "):
        report.assert_sequence_mean()
    (kept,) = (tmp_path / "kept").iterdir()
    jsonschema.validate(json.loads(kept.read_text()), SCHEMA)
    page = show(kept)
    assert page.inner_text("h2").endswith("::test_a_failing_assertion_saves_what_the_page_shows")
    assert "every sequence has weight 1/B" in page.inner_text(".expected")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"schemaVersion": 1, "aggreg', "cut short"),
        ('{"model_type": "llama"}', "not a Token X-ray report or export"),
        ('{"format": "token-xray-report", "schemaVersion": 2}', "Upgrade"),
        ('{"format": "token-xray-leaks", "schemaVersion": 2}', "Upgrade"),
    ],
)
def test_bad_json_is_named_and_leaves_the_old_page(tmp_path, content, cause):
    source, out = tmp_path / "in.json", tmp_path / "out.html"
    source.write_text(content)
    out.write_text("old")
    message = refusal(source, out)
    assert str(source) in message and cause in message
    assert out.read_text() == "old"
    assert sorted(tmp_path.iterdir()) == [source, out]


def test_a_file_past_the_size_limit_is_refused(tmp_path):
    with open(tmp_path / "in.json", "wb") as sparse:
        sparse.truncate((512 << 20) + 1)
    assert "the limit is" in refusal(tmp_path / "in.json", tmp_path / "out.html")


def test_no_report_is_overwritten(tmp_path):
    first, second = tmp_path / "report", tmp_path / "second.json"
    for path in (first, second):
        path.write_bytes(EXPORT.read_bytes())
    for out in (first, second):
        assert "would be written over" in refusal(first, out)
        assert out.read_bytes() == EXPORT.read_bytes()


def test_missing_paths_are_named(tmp_path):
    assert "cannot read" in refusal(tmp_path / "none.json", tmp_path / "out.html")
    assert "cannot write" in refusal(EXPORT, tmp_path / "none/out.html")
