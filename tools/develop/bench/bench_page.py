"""The page of a report of 100,000 tokens: writing it, and opening it in Chromium."""

import statistics
import subprocess
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from playwright.sync_api import sync_playwright
from token_xray import xray

PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


def mean_of_sequence_means(model: Any, sequences: list[list[int]]) -> None:
    for sequence in sequences:
        ids = torch.tensor([sequence])
        (model(input_ids=ids, labels=ids).loss / len(sequences)).backward()


def measure(what: str, work: Callable[[], object], target: str = "") -> None:
    seconds = statistics.median(timeit.repeat(work, number=1, repeat=5))
    print(f"  {what:<60} {seconds:9.3g} s      {target}", flush=True)


def main() -> None:
    chromium = subprocess.check_output([Path(__file__).parents[1] / "need-chromium"], text=True)
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        saved, html = Path(folder, "report.json"), Path(folder, "report.html")
        xray(mean_of_sequence_means, [100, 400, 175, 325] * 100).save(saved)
        command = ["token-xray", "page", str(saved), str(html)]
        measure(
            "token-xray page, 100,000 tokens",
            lambda: subprocess.run(command, check=True, capture_output=True),
        )
        browser = playwright.chromium.launch(executable_path=chromium.strip())

        def open_page() -> None:
            page = browser.new_page()
            page.goto(html.as_uri())
            page.wait_for_selector("canvas")
            page.evaluate(PAINTED)
            page.close()

        measure("opening it in a new tab, until it is painted", open_page, "target: about 1")


if __name__ == "__main__":
    main()
