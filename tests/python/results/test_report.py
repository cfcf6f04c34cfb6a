import json
import pickle
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from token_xray import Cause, Report, Verdict, xray
from token_xray._results.notebook import draw

LENGTHS = [5, 9, 3, 12, 7, 4, 10, 6]


@pytest.fixture(scope="module")
def wrong(mean_of_means):
    return xray(mean_of_means, LENGTHS)


def test_survives_saving_and_pickling(wrong, tmp_path):
    wrong.save(tmp_path / "report.json")
    for again in (Report.load(tmp_path / "report.json"), pickle.loads(pickle.dumps(wrong))):
        assert again.weights == wrong.weights
        assert again.check_token_mean().message == wrong.check_token_mean().message
    with pytest.raises(ValueError):
        Report.from_json(wrong.to_json()[:-20])


def test_intended_weights_of_another_shape_are_refused(wrong):
    with pytest.raises(ValueError, match="8"):
        wrong.assert_weights([[1.0]])
    with pytest.raises(TypeError, match="row of numbers per sequence"):
        wrong.assert_weights([1.0] * 48)


def test_draws_a_bar_for_each_token(wrong):
    page = ElementTree.fromstring(wrong._repr_html_())
    heights = [float(bar.get("height")) for bar in page.iter("rect")]
    assert len(heights) == 48
    # Sequence 4 has the most weight, and starts at target 25.
    assert heights.index(max(heights)) == 25
    assert page.find("pre").text == wrong.check_token_mean().message


def test_a_small_weight_is_not_drawn_as_zero(token_mean):
    def tiny(model, sequences):
        model.get_output_embeddings().register_forward_hook(lambda _, __, out: scaled(out))
        token_mean(model, sequences)

    def scaled(logits):
        logits.register_hook(lambda gradient: gradient * 3e-4)

    report = xray(tiny, LENGTHS)
    spans = [row[2].text for row in ElementTree.fromstring(report._repr_html_()).iter("tr")]
    assert spans[1:] == ["0.0003"] * 8
    assert "every weight is 0.0003/N" in repr(report)


def test_a_verdict_and_its_causes_have_public_types(wrong):
    verdict = wrong.check_token_mean()
    assert isinstance(verdict, Verdict) and isinstance(verdict.causes[0], Cause)
    assert f"{verdict.outcome}" == "fail"


@pytest.mark.parametrize("options", [[], ["-W", "error"]])
def test_a_pass_under_pytest_says_what_its_lengths_hide(token_mean, tmp_path, options):
    xray(token_mean, [5, 5, 5, 5]).save(tmp_path / "even.json")
    xray(token_mean).save(tmp_path / "default.json")
    (tmp_path / "test_mine.py").write_text(
        "from token_xray import Report\n"
        "def test_even():\n"
        "    Report.load('even.json').assert_token_mean()\n"
        "def test_default():\n"
        "    Report.load('default.json').assert_token_mean()\n"
    )
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", *options]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "2 passed, 1 warning" in printed
    assert "test_mine.py:3: BlindSpotWarning: This check passes" in printed
    assert "cannot see a mean of sequence means" in printed


def test_a_drawing_is_bounded_and_keeps_text_as_text():
    page = draw("<b>", [[1.0] * 5000] * 200 + [[float("nan")]], [0] * 201, "fail", "<script>")
    assert len(page) < 500_000
    assert ElementTree.fromstring(page).find("pre").text == "<script>"


def test_a_failure_under_pytest_shows_the_cause_and_keeps_a_panel(wrong, tmp_path, monkeypatch):
    wrong.save(tmp_path / "report.json")
    (tmp_path / "test_mine.py").write_text(
        "from token_xray import Report\n"
        "def test_mine():\n"
        "    Report.load('report.json').assert_token_mean()\n"
    )
    (tmp_path / "kept").mkdir()
    monkeypatch.setenv("TOKEN_XRAY_REPORT_DIR", "kept")
    command = [sys.executable, "-m", "pytest", "test_mine.py"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "Cause: a mean of micro-batch means" in printed
    assert "_report.py" not in printed
    (kept,) = (tmp_path / "kept").iterdir()
    (panel,) = json.loads(kept.read_text())["aggregation"]["panels"]
    assert (panel["kind"], panel["title"]) == ("user", "test_mine.py::test_mine")
