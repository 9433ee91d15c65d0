import pytest
from PIL import Image

from rollgrad.report import write_report
from tests.report.browsing import DRAWN, chromium, fits, opened
from tests.report.made_up import folder, full_run, write_lines

SCRIPT = "</script><script>window.ran = true</script><!--"
TAGS = "<b>x<a href='#x'>y<img src=x onerror='window.ran=true'>"


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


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
    logs = {"samples": [{"step": 1, "prompt": TAGS + "w" * 300, "extra": {TAGS: SCRIPT, "n": [1, None]}} | tokens]}
    folder(tmp_path / TAGS, [row], {"model": {"name": SCRIPT}, TAGS: SCRIPT}, **logs)
    if runs == 2:
        folder(tmp_path / "other", [row], {"seed": 0}, rollouts=[{"step": 1, "completion": SCRIPT}])
    with opened(browser, write_report([tmp_path]), width=380) as page:
        page.get_by_text("Other metrics").click()
        page.wait_for_selector("details .js-plotly-plot")
        assert page.locator(".completion").inner_text().startswith(f"{SCRIPT}\\u202etool")
        assert page.locator(".completion .untrained").inner_text() == "tool"
        assert page.locator(".extra dt, .extra dd").all_inner_texts() == [TAGS, SCRIPT, "n", "[1, null]"]
        assert any(text.startswith("<b>x<a") for text in page.locator(".chart svg text").all_text_contents())
        assert SCRIPT in page.locator("main").text_content().partition("Samples")[0]
        if runs == 2:
            page.locator("#sample-run").select_option("other")
            assert page.locator(".completion").inner_text() == SCRIPT
        assert page.locator("main img, main script, main a[href], main svg a").count() == 0
        assert page.evaluate("window.ran") is None and fits(page)


def test_a_sample_is_shown_with_its_images(browser, tmp_path):
    sample = {"step": 1, "completion": "two", "images": ["a.png", TAGS]}
    folder(tmp_path / "run", [{"step": 1}], {"seed": 0}, samples=[sample])
    Image.new("RGB", (900, 100), "red").save(tmp_path / "run" / "a.png")
    with opened(browser, write_report([tmp_path / "run"]), width=380) as page:
        page.wait_for_function("() => document.querySelector('.sample img').naturalWidth === 384")
        assert page.locator(".sample .images").inner_text().startswith("Image 2 of the prompt is missing") and fits(
            page
        )


def test_an_episode_is_a_conversation_with_its_calls_rewards_and_branches(browser, tmp_path):
    calling = {"role": "assistant", "content": TAGS, "tool_calls": [{"name": SCRIPT, "arguments": '{"a": 2}'}]}
    turns = [calling | {"reward": -0.25}, {"role": "tool", "name": TAGS, "content": SCRIPT * 9}] * 30
    sample = {
        "step": 1,
        "prompt": "p",
        "reward": 1,
        "tokens": ["a"],
        "conversation": turns,
        "branches": [turns[:1]] * 6,
    }
    full_run(tmp_path / "run", 1)
    write_lines(
        tmp_path / "run/samples.jsonl", [sample, sample | {"conversation": [7, {"tool_calls": 1}], "branches": [3]}]
    )
    with opened(browser, write_report([tmp_path]), width=400) as page:
        card = page.locator(".sample").first
        assert card.locator(".message:visible").count() == 40 and "20 messages left out" in card.inner_text()
        assert card.locator(".call").first.inner_text() == f'Calls {SCRIPT} with {{"a": 2}}'
        assert set(card.locator(".turn-reward:visible").all_inner_texts()) == {"Reward -0.25"}
        assert "7 branches" in card.inner_text() and "2 more branches left out" in card.inner_text()
        card.get_by_text("Branch 2").click()
        assert card.locator(".said:visible").last.inner_text() == TAGS
        assert page.evaluate("window.ran") is None and fits(page)
