"""The page as a whole, in Chromium."""

import json
import math
import re

import pytest
from playwright.sync_api import expect

MARKUP = "</script><!--<script><img src=x onerror=alert(1)> & /* export */ \u2028 </title>"


def panels_of(export):
    return export["aggregation"]["panels"] + export["leak"]["panels"]


def test_every_scenario_has_its_panel_with_kind_and_versions(show, real_export):
    page = show(real_export)
    shown = dict(page.locator(".panel").evaluate_all("all => all.map(p => [p.id, p.textContent])"))
    panels = panels_of(json.loads(real_export.read_text()))
    assert len(shown) == len(panels)
    for panel in panels:
        wanted = [panel["title"], panel["kind"], panel["summary"], *panel["versions"].values()]
        wanted += [cause[part] for cause in panel["causes"] for part in ("text", "fix")]
        assert "token-xray" in shown[panel["id"]]
        assert [words for words in wanted if words not in shown[panel["id"]]] == []
    page.set_viewport_size({"width": 360, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_link_leads_to_its_panel(show, saved):
    page = show(saved("export_v1.json"))
    last = page.locator(".panel").last
    expect(last).not_to_be_in_viewport()
    link = f"{page.url}#{last.get_attribute('id')}"
    page.locator("nav a").last.click()
    assert page.url == link
    page.goto("about:blank")
    page.goto(link)
    expect(last).to_be_in_viewport()


def test_surprises_come_first_and_then_findings(show, saved):
    export = saved("export_v1.json")
    order = ["fail", "no reading", "pass", "skipped"]

    def verdicts():
        badges = show(export).locator(".panel .badge").all()
        return [badge.get_attribute("aria-label") for badge in badges]

    assert verdicts() == sorted((panel["verdict"] for panel in panels_of(export)), key=order.index)
    next(p for p in panels_of(export) if p["verdict"] == "pass")["surprise"] = "expected a fault"
    assert verdicts()[:2] == ["pass", "fail"]


def test_markup_stays_text(show, saved):
    export = saved("export_v1.json")
    for panel in panels_of(export):
        texts = ["id", "kind", "title", "summary", "surprise", "objective", "precision"]
        panel |= dict.fromkeys(texts, MARKUP) | {"notes": [MARKUP], "blindSpots": [MARKUP]}
        panel["versions"] = {MARKUP: MARKUP}
        panel["causes"] = [dict.fromkeys(["id", "text", "fix"], MARKUP)]
        for target in panel.get("unintended", []):
            target["kind"] = MARKUP
    page = show(export, width=360)
    assert page.locator("h2").all_text_contents() == [MARKUP] * len(panels_of(export))
    assert page.locator("img").count() == 0
    assert page.locator("script").count() == 2
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_an_export_with_little_or_nothing_in_it_opens(show):
    export = {"schemaVersion": 1, "aggregation": {"panels": []}, "leak": {"panels": []}}
    assert "No checks" in show(export).inner_text("h1")
    export["leak"]["panels"] = [{"id": "a", "kind": "real", "title": "A", "maxLeak": 0.5}]
    page = show(export)
    assert page.title().startswith("not judged: A")
    assert "0.5" in page.inner_text("footer")


# Linear RGB as seen with normal vision, protanopia, deuteranopia and tritanopia: the matrices of
# Machado, Oliveira and Fernandes (2009), to two decimals.
VISIONS = [
    [[1, 0, 0], [0, 1, 0], [0, 0, 1]],
    [[0.15, 1.05, -0.20], [0.11, 0.79, 0.10], [0.00, -0.05, 1.05]],
    [[0.37, 0.86, -0.23], [0.28, 0.67, 0.05], [-0.01, 0.04, 0.97]],
    [[1.26, -0.08, -0.18], [-0.08, 0.93, 0.15], [0.00, 0.69, 0.30]],
]
TO_WHITE_RELATIVE_XYZ = [[0.434, 0.376, 0.190], [0.213, 0.715, 0.072], [0.018, 0.109, 0.873]]


def times(matrix, vector):
    return [min(max(math.sumprod(row, vector), 0), 1) for row in matrix]


def linear(colour):
    channels = [int(pair, 16) / 255 for pair in re.findall(r"\w\w", colour)]
    return [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]


def lab(rgb):
    xyz = times(TO_WHITE_RELATIVE_XYZ, rgb)
    x, y, z = (t ** (1 / 3) if t > 0.008856 else 7.787 * t + 16 / 116 for t in xyz)
    return 116 * y - 16, 500 * (x - y), 200 * (y - z)


def least_distance(a, b):
    return min(math.dist(*(lab(times(eye, linear(c))) for c in (a, b))) for eye in VISIONS)


def test_the_colour_check_confuses_red_with_green():
    assert least_distance("#d62728", "#2ca02c") < 12


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_colours_stay_apart_for_colour_blind_readers(show, saved, scheme):
    page = show(saved("report_v1.json"), scheme=scheme)

    def colour(name):
        return page.evaluate(f"getComputedStyle(document.body).getPropertyValue('--{name}')")

    assert (lab(linear(colour("card")))[0] < 50) == (scheme == "dark")
    pairs = []
    for step in "1234":
        for low, high in [("below", "above"), ("negative", "positive")]:
            pairs += [(low + step, high + step), (low + step, "even"), (high + step, "even")]
        pairs += [("leak" + step, other) for other in ("zero", "own", "declared")]
    # A difference of about 2 is just noticeable.
    assert [pair for pair in pairs if least_distance(*map(colour, pair)) < 12] == []
