import pytest
from token_xray import _scenarios
from token_xray._core import PanelVerdict


@pytest.mark.parametrize("scenario", _scenarios.scenarios(), ids=lambda scenario: scenario.id)
def test_scenario_reads_as_expected(scenario, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    panel = _scenarios.run(scenario)
    assert panel.surprise == ""
    assert panel.verdict in (PanelVerdict.PASS, PanelVerdict.FAIL), panel.summary
    assert panel.section == scenario.section
    assert "transformers" in panel.versions
    assert not list(tmp_path.iterdir())


def test_ids_are_unique():
    ids = [scenario.id for scenario in _scenarios.scenarios()]
    assert len(set(ids)) == len(ids)


def test_a_missing_library_is_skipped_and_an_exception_is_a_surprise():
    missing = _scenarios.run(_scenarios.Scenario("a", "A", lambda: 1 / 0, needs=["not_installed"]))
    assert (missing.verdict, missing.summary) == (
        PanelVerdict.SKIPPED,
        "not_installed is not installed",
    )
    broken = _scenarios.run(_scenarios.Scenario("a", "A", lambda: 1 / 0))
    assert broken.verdict == PanelVerdict.NO_READING
    assert "ZeroDivisionError" in broken.surprise
