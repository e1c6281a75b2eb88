"""The page in a real browser."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


def opened(browser, results, width=1280):
    """The page with everything unfolded, what it asked for, and what the browser complained of."""
    page, requests, complaints = browser.new_page(viewport={"width": width, "height": 900}), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto((results.folder / "report.html").as_uri())
    page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
    return page, [url for url in requests if not url.startswith("data:")], complaints


@pytest.mark.parametrize("width", [1280, 360])
@pytest.mark.parametrize("study", ["usual", "hostile"])
def test_the_page_stands_alone_and_fits(browser, request, study, width):
    results = request.getfixturevalue(study)
    page, requests, complaints = opened(browser, results, width)
    assert requests == [page.url]
    assert complaints == []
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) == len(list((results.folder / "figures").iterdir()))
    assert all(widths)
    assert page.evaluate("[...document.links].every(link => document.querySelector(link.hash))")


def test_names_stay_text(browser, hostile):
    page, _, _ = opened(browser, hostile)
    assert page.title().startswith("</title><img src=x>")
    assert page.locator("script, u, s, q, em, img[src=x], a[href=x]").count() == 0
    text = page.inner_text("body")
    for name in ("<script>document.title='run'</script>", "<u>sex", "<s>f", "<i>no", "<a href='x'>{{ 7 * 7 }}</a>"):
        assert name in text
