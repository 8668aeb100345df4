import shutil

import pytest
from conftest import TINY, TINY_AUDIT, rows, run, write_tree
from playwright.sync_api import sync_playwright

import run_xai
from weather.records.classify import ClassifyResults
from weather.report.findings import findings
from weather.runs.formats import read_json

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
NAMES = ["<script>document.title=1", "=1+1", r"$\oops$"]


@pytest.fixture(scope="module")
def odd_names(tmp_path_factory):
    root = tmp_path_factory.mktemp("names")
    run(run_xai.main, "--data", write_tree(root / "<b>", NAMES), "--out", root / "out", *TINY, *TINY_AUDIT)
    return root / "out"


def test_names_stay_text_in_the_page_and_every_csv(odd_names):
    page = (odd_names / "report.html").read_text()
    assert "<script" not in page and "<b>" not in page and "&lt;script&gt;" in page
    cells = {cell for path in odd_names.rglob("*.csv") for row in rows(path) for cell in row.values()}
    assert "'=1+1" in cells and not any(cell.startswith("=") for cell in cells)


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium or Chrome on the PATH")
def test_the_page_opens_offline_and_fits_wide_and_narrow_windows(odd_names):
    with sync_playwright() as playwright:
        page, requests = playwright.chromium.launch(executable_path=BROWSER, args=QUIET).new_page(offline=True), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((odd_names / "report.html").as_uri())
        assert len(requests) == 1 and page.title() == "Weather audit: <b>"
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.evaluate("[...document.links].every(link => document.querySelector(link.hash))")
        text = page.inner_text("body")
        assert all(f"Table {n}." in text for n in range(1, 6)) and all(f"Figure {n}." in text for n in range(1, 8))
        page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
        for width in (1400, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.parametrize(
    ("low", "high", "answer"),
    [(0.1, 0.3, "No."), (-0.1, 0.3, "It may"), (-0.3, -0.1, "Yes"), (None, None, "The data cannot say")],
)
def test_the_colour_finding_follows_its_interval(trained, low, high, answer):
    record = read_json(trained / "internal/results.json", ClassifyResults)
    for difference in record.differences:
        difference.low, difference.high = low, high
    [finding] = findings({"internal": record}, None)
    assert finding.answer.startswith(answer)
