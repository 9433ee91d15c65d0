import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

from rollgrad.report import write_report
from tests.report.made_up import folder, full_run

SCRIPT = "</script><script>window.ran = true</script><!--"
TAGS = "<b>x<a href='#x'>y<img src=x onerror='window.ran=true'>"
DRAWN = "body[aria-busy=false]"


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        if os.environ.get("ROLLGRAD_REQUIRE_BROWSER"):
            pytest.fail("ROLLGRAD_REQUIRE_BROWSER is set, and there is no chromium on PATH.")
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@contextmanager
def opened(browser, file, width=1280):
    """Fails if the page asks for anything but itself, or logs an error."""
    with browser.new_context(viewport={"width": width, "height": 900}, offline=True) as context:
        page, requests, errors = context.new_page(), [], []
        page.set_default_timeout(120_000)
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.goto(file.as_uri())
        page.wait_for_selector(DRAWN)
        yield page
        assert errors == [] and len(requests) == 1


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_twelve_runs_of_a_thousand_steps_are_four_lines_with_bands_that_can_be_hidden(browser, tmp_path):
    for lr in range(4):
        for seed in range(3):
            full_run(tmp_path / f"lr={lr},seed={seed}", 1000, seed, lr)
    file = write_report([tmp_path])
    assert file.stat().st_size < 8e6
    with opened(browser, file) as page:
        assert page.locator(".chart:visible").count() == page.locator(".chart.js-plotly-plot").count() > 15
        reward = page.locator(".chart").first
        assert reward.locator(".scatterlayer .trace").count() == 4 + 4 and fits(page)

        page.locator("#sample-step").fill("0")
        page.locator("#sample-run").select_option("lr=3,seed=2")
        assert page.locator("#sample-at").inner_text() == "1"
        assert page.locator(".completion .fork").count() == 4
        colours = page.locator(".completion span").evaluate_all("s => s.map(x => getComputedStyle(x).backgroundColor)")
        assert len(set(colours)) > 5

        page.get_by_role("button", name="lr=2").click()
        page.wait_for_selector(DRAWN)
        assert reward.locator(".scatterlayer .trace").count() == 3 + 3


@pytest.mark.parametrize("runs", [1, 2])
def test_markup_in_completions_names_and_settings_is_shown_as_text_on_a_narrow_screen(runs, browser, tmp_path):
    row = {"step": 1, "time/step": 1, TAGS: 1, f"reward/{TAGS}/mean": 1, "reward/b/mean": 2, "completion/truncated": 1}
    tokens = {"tokens": [SCRIPT, "\u202e", "tool", "\ud800"], "entropy": [1, 0, None, 0], "forks": [0]}
    logs = {"samples": [{"step": 1, "prompt": TAGS + "w" * 300} | tokens]}
    folder(tmp_path / TAGS, [row], {"model": {"name": SCRIPT}, TAGS: SCRIPT}, **logs)
    if runs == 2:
        folder(tmp_path / "other", [row], {"seed": 0}, rollouts=[{"step": 1, "completion": SCRIPT}])
    with opened(browser, write_report([tmp_path]), width=380) as page:
        page.get_by_text("Other metrics").click()
        page.wait_for_selector("details .js-plotly-plot")
        assert page.locator(".completion").inner_text().startswith(f"{SCRIPT}\\u202etool")
        assert page.locator(".completion .untrained").inner_text() == "tool"
        assert any(text.startswith("<b>x<a") for text in page.locator(".chart svg text").all_text_contents())
        assert SCRIPT in page.locator("main").text_content().partition("Samples")[0]
        if runs == 2:
            page.locator("#sample-run").select_option("other")
            assert page.locator(".completion").inner_text() == SCRIPT
        assert page.locator("main img, main script, main a[href], main svg a").count() == 0
        assert page.evaluate("window.ran") is None and fits(page)
