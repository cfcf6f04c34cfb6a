"""Panels of leaks, in Chromium."""


def shades(page, figure=0):
    cells = page.locator("figure").nth(figure).locator(".cell")
    return cells.evaluate_all("cells => cells.map(cell => cell.classList[1])")


def test_a_saved_report_shows_its_matrix_with_future_and_padding(show, saved):
    page = show(saved("leaks_v1.json"))
    assert page.inner_text(".headline") == "2 of 3 sequences read tokens that they must not see"
    assert page.inner_text(".keys") == "sequences 0 and 1 read padding"
    assert shades(page)[5:10] == ["declared", "own", "zero", "zero", "leak4"]
    assert "pass a mask" in page.inner_text(".fix")


def test_the_least_leak_is_not_zero(show, saved):
    matrix = [[1, 0, 0], [1e-300, 1, 0], [0, 0, 1]]
    page = show(saved("leaks_v1.json") | {"matrix": matrix, "declared": [[], [], []]})
    assert shades(page)[5:8] == ["leak1", "own", "zero"]
    page.locator(".cell").nth(5).hover()
    assert page.inner_text(".tooltip").endswith("sequence 1 into sequence 0: 1e-300, a leak.")
    page.locator(".cell").nth(1).hover()
    assert page.inner_text(".tooltip").endswith("exactly 0.")


def test_a_declared_flow_is_no_leak(show, saved):
    page = show(saved("leaks_v1.json") | {"padding": [0, 0, 0], "causes": [], "maxLeak": 0})
    assert page.inner_text(".headline") == "Nothing leaks: exactly 0, but for what was declared"


def test_the_token_map_tells_the_past_from_the_future(show, saved):
    one = {"lengths": [2], "matrix": [[1]], "declared": [[]], "future": [0.5], "padding": [0]}
    page = show(saved("leaks_v1.json") | one | {"tokenMap": [[1, 0.5], [0.5, 1]]})
    assert shades(page, 1) == ["own", "leak4", "own", "own"]
