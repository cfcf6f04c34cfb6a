"""Panels of weights, in Chromium."""

import re

import pytest

# Micro-batches of 2 and 6 targets, each under its own mean: w·N = 8 / (2 · 2) and 8 / (2 · 6).
MEAN_OF_MEANS = [[2], [2], [2 / 3] * 4, [2 / 3] * 2]
SPLIT = [[[0, 1], [2, 3]]]


def shades(page, title="Measured"):
    cells = page.locator(".map", has=page.get_by_role("heading", name=title, exact=True))
    return cells.locator(".cell").evaluate_all("cells => cells.map(cell => cell.classList[1])")


def test_the_finding_its_cause_and_its_fix_are_on_the_first_screen(show, report_of):
    page = show(report_of(MEAN_OF_MEANS, split=SPLIT))
    assert page.inner_text(".headline") == "All 8 targets have the wrong weight"
    assert page.locator(".keys .key").all_inner_texts() == [
        "2 above the intended weight, in sequences 0 and 1",
        "6 below the intended weight, in sequences 2 and 3",
    ]
    assert "microbatch-mean" in page.inner_text(".cause")
    assert "divide by the targets" in page.inner_text(".fix")
    legend = page.locator(".legend").bounding_box()
    assert legend["y"] + legend["height"] < 900


def test_the_map_is_centred_on_the_intended_weight(show, report_of):
    page = show(report_of([[1.5, 1, 0.5], [1 + 1e-12, 1.001]]))
    assert shades(page) == ["above4", "even", "below4", "idle", "even", "above1", "idle"]
    assert set(shades(page, "Intended")) == {"even", "idle"}
    assert page.locator(".stops span").all_inner_texts() == ["0.5", "1, as intended", "1.5"]
    measured, intended = (each.bounding_box() for each in page.locator(".plot").all())
    assert measured["y"] == intended["y"] and measured["x"] < intended["x"]


def test_a_small_weight_is_not_written_as_zero(show, report_of):
    rows = [[3e-4, 3e-4], [1, 1], [0, 1e-17], [1e-8, 1e-8]]
    page = show(report_of(rows, rounding=[0, 0, 0, 1e-8]))
    assert page.locator(".first .aside span").all_inner_texts() == ["3e-4", "1", "0", "0"]
    assert page.locator(".first .cell").all_inner_texts()[:2] == ["3e-4", "3e-4"]


def test_a_right_step_shows_no_finding(show, report_of):
    page = show(report_of([[1, 1], [1, 1]]))
    assert page.inner_text(".badge") == "✓ PASS"
    assert set(shades(page)) == {"even", "idle"}
    assert "Blind to" in page.inner_text(".panel")


def test_signed_weights_are_judged_against_the_reports_own_objective(show, report_of):
    objective = {"description": "a pair", "weights": [[0.25] * 2, [-0.25] * 2], "rivals": []}
    assert show(report_of([[1, 1], [-1, -1]], objective=objective)).title().startswith("pass")
    page = show(report_of([[1, 1], [-1, -0.5]], objective=objective))
    assert shades(page, "Measured minus intended")[3:5] == ["even", "above4"]
    assert shades(page)[3:5] == ["negative4", "negative2"]
    assert shades(page, "Intended")[:4] == ["positive4", "positive4", "idle", "negative4"]


def test_the_objective_can_be_chosen(show, report_of):
    report = report_of([[2], [2 / 3] * 3])
    assert "assumed" in show(report).inner_text(".expected")
    assert show(report, "--objective", "sequence-mean").title().startswith("pass")


def test_an_unknown_scale_is_named_and_left_out(show, report_of):
    page = show(report_of([[7, 7], [7]], shapeOnly=True))
    assert "up to a common scale" in page.inner_text(".headline")
    assert "The scale is unknown" in page.inner_text(".panel")
    assert page.locator(".first .aside span").all_inner_texts() == ["1", "1"]
    page = show(report_of([[15, 5], [10]], shapeOnly=True))
    assert "largest deviation0.5" in page.text_content("footer")


def test_no_reading_draws_no_map(show, report_of):
    why = {"id": "no-gradient", "text": "no gradient arrived.", "fix": "call backward."}
    page = show(report_of([[1, 1]], weights=[[None, None]], noReading=why))
    assert "No reading" in page.inner_text(".headline")
    assert "call backward." in page.inner_text(".fix")
    assert page.locator(".plot").count() == 0


def test_hover_and_keys_give_exact_values(show, report_of):
    page = show(report_of(MEAN_OF_MEANS, split=SPLIT))
    page.locator(".cell").nth(5).hover()
    exact = "Sequence 2 (micro-batch 1), position 1: measured w·N 0.6666666666666666, intended 1"
    assert page.inner_text(".tooltip").startswith(exact)
    page.reload()
    for key in ["Tab", "ArrowDown", "ArrowDown", "ArrowRight"]:
        page.keyboard.press(key)
    assert page.inner_text(".readout").startswith(exact)
    page.keyboard.press("End")
    assert page.inner_text(".readout").endswith("position 4: no target is intended.")


def test_a_check_of_updates_says_where_the_fault_enters(show, saved):
    page = show(saved("export_v1.json"))
    assert "at the update" in page.inner_text("#epoch-leftover .enters")
    assert page.locator(".enters").count() == 1


def test_prompts_shift_the_targets(show, report_of):
    page = show(report_of([[1.5, 0.5]], lengths=[5], seenLengths=[5], runs=[[[3, 5]]]))
    assert shades(page) == ["idle", "idle", "above4", "below4", "idle"]


def test_rows_are_grouped_by_rank_and_micro_batch(show, report_of):
    page = show(report_of(MEAN_OF_MEANS, split=[[[0], [2]], [[1, 3]]]))
    assert page.locator(".first .names span").all_inner_texts() == ["0", "2", "1", "3"]
    ranks, batches = (band.locator(".bracket") for band in page.locator(".band").all())
    assert ranks.all_inner_texts() == ["0", "1"]
    assert batches.all_inner_texts() == ["0", "1", "0"]
    page.locator(".cell").nth(7).hover()
    assert page.inner_text(".readout").startswith("Sequence 1 (rank 1, micro-batch 0)")


def test_unintended_targets_are_marked_where_they_stand(show, saved):
    page = show(saved("report_v1.json"))
    assert "2 unintended targets are trained" in page.inner_text(".headline")
    first, _ = page.locator(".plot .mark").all()
    box = first.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    assert re.match(r"Sequence 0 .*position 4: .*Unintended.*boundary", page.inner_text(".readout"))


@pytest.mark.parametrize(("sequences", "targets"), [(100, 1000), (1, 100_000), (50_000, 2)])
def test_one_wrong_token_in_100_000_is_seen_and_reached(show, report_of, sequences, targets):
    rows = [[1] * targets for _ in range(sequences)]
    row, position = sequences // 3, targets // 3 + 1
    rows[row][position] = 0
    page = show(report_of(rows))
    assert page.inner_text(".headline") == "1 of 100,000 targets has the wrong weight"
    blue_pixels = page.locator("canvas").first.evaluate("""canvas => {
        const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        return data.filter((red, i) => i % 4 === 0 && data[i + 2] > red + 60).length;
    }""")
    assert blue_pixels == page.locator(".ring").count() == 1
    page.get_by_role("button", name="Next finding").click()
    assert f"Sequence {row}, position {position}: measured w·N 0," in page.inner_text(".readout")
    zoom = page.get_by_role("button", name="Zoom in")
    while zoom.is_enabled():
        zoom.click()
    assert shades(page).count("below4") == 1
