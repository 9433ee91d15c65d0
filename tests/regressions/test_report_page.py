"""What a reader sees of the report in a browser. Tests that only read a page share it."""

import json
import re

import pytest

from rollgrad.report import write_report
from tests.report.browsing import DRAWN, chromium, fits, opened
from tests.report.made_up import folder, rising, scripted_run, write_lines

NAMES = [f"objective.entropy_bonus={bonus}+update.lr=1e-05" for bonus in ("0", "0.01", "0.1")]
QUESTION = "What is 6 times 7?"
TIMES = {f"time/{part}": 1 for part in ("sample", "reward", "score", "forward", "backward", "optimizer")}


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


def samples(name, steps):
    prompt = "You are a careful assistant, who thinks first. " * 40 + QUESTION
    facts = {"prompt": prompt, "reward": 1, "entropy": [2.0, 0.1], "forks": [0]}
    return [{"step": step, "tokens": [name, f" at {step}"], **facts} for step in steps]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Three experiments of two seeds, so with no whiskers. The first has a warning that ends early."""
    root = tmp_path_factory.mktemp("sweep")
    for n, name in enumerate(NAMES):
        for seed in (0, 1):
            metrics = [{"step": step, "reward/mean": n + step / 40, "time/step": 7, **TIMES} for step in range(1, 41)]
            if n == seed == 0:
                metrics[0] |= {"completion/truncated": 1}
            passes = [{"step": 40, "pass@1": 0.5, "ci_low/pass@1": 0.4, "ci_high/pass@1": 0.6}]
            config = {"seed": seed, "objective": {"entropy_bonus": n / 10}}
            run = f"{name}+seed={seed}"
            folder(root / run, metrics, config, eval=passes, samples=samples(run, range(1, 41)))
    return write_report([root])


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    """A run of 24 steps, whose reward is still creeping up, and which is evaluated with another reward."""
    config = {"eval": {"rewards": [{"function": "r.py:marker"}]}}
    rewards = {"correct": lambda done: 0.9 * rising(done) + 0.09 * done, "format": (rising, 0.5)}
    run = scripted_run(tmp_path_factory.mktemp("single") / "run", 24, [0.2, 0.9], config, **rewards)
    write_lines(run / "samples.jsonl", samples("run", [24]))
    return write_report([run])


@pytest.fixture(scope="module")
def single_page(browser, single):
    with opened(browser, single) as page:
        yield page


@pytest.fixture(scope="module")
def phone(browser, sweep):
    with opened(browser, sweep, width=390, has_touch=True, is_mobile=True) as page:
        yield page


@pytest.fixture(scope="module")
def desktop(browser, sweep):
    with opened(browser, sweep) as page:
        yield page


def figure(page, title):
    return page.locator("figure").filter(has=page.get_by_role("heading", name=title, exact=True))


def x_range(chart):
    # Touches are delivered with a frame, and aimed at what the frame before showed.
    chart.page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    chart.page.wait_for_selector(DRAWN)
    return chart.locator(".chart").evaluate("chart => chart.layout.xaxis.range")


def test_after_back_the_samples_are_those_of_the_chosen_run_and_step(browser, sweep):
    run = f"{NAMES[2]}+seed=1"
    with opened(browser, sweep, loads=2) as page:
        page.locator("#sample-run").select_option(run)
        page.locator("#sample-step").fill("6")
        page.goto("about:blank")
        page.go_back()
        page.wait_for_selector(DRAWN)
        controls = [page.locator(f"#sample-{name}").input_value() for name in ("run", "step")]
        assert controls == [run, "6"]
        assert page.locator(".completion").inner_text() == f"{run} at 7"
        assert page.locator("#sample-at").inner_text() == "7"


def test_a_diagnostic_and_a_tile_give_the_same_first_and_last_reward(single_page):
    said = re.search(r"reward rose from ([\d.]+) to ([\d.]+\d)", single_page.locator("main").inner_text())
    tile = single_page.locator(".tiles .card", has_text="Reward").locator("dd").first.inner_text()
    assert tile == f"{said[1]} → {said[2]}"


def test_the_held_out_chart_names_its_own_rewards(single_page):
    training, held_out = (figure(single_page, title).inner_text() for title in ("Reward", "Held-out reward"))
    assert "marker" in held_out and "correct" not in held_out
    assert re.search(r"correct \+ 0.5 . format", training) and "marker" not in training


# The boxes of the visible text in an element that holds exactly this text.
BOXES = """(root, text) => {
  const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT), boxes = [];
  while (walker.nextNode()) {
    const range = new Range(), start = walker.currentNode.data.lastIndexOf(text);
    if (start < 0) continue;
    range.setStart(walker.currentNode, start);
    range.setEnd(walker.currentNode, start + text.length);
    boxes.push(range.getBoundingClientRect().toJSON());
  }
  return boxes.filter((box) => box.width);
}"""


def on_screen(root, text):
    return [box for box in root.evaluate(BOXES, text) if box["left"] >= 0 and box["right"] <= 390]


@pytest.mark.parametrize(
    ("table", "name", "value"), [("#differences", NAMES[2], "0.2"), ("#runs tbody", "Reward", "2.89")]
)
def test_on_a_phone_a_table_shows_each_value_beside_its_name(phone, table, name, value):
    names, (shown,) = on_screen(phone.locator(table), name), on_screen(phone.locator(table), value)
    assert any(box["top"] < shown["bottom"] and shown["top"] < box["bottom"] for box in names) and fits(phone)


def test_on_a_phone_the_time_legend_shows_all_seven_names(phone):
    legend = phone.locator("#time .legend .bg").bounding_box()
    names = [name.bounding_box() for name in phone.locator("#time .legendtext").all()]
    assert len(names) == 7
    assert all(legend["y"] <= box["y"] + box["height"] / 2 <= legend["y"] + legend["height"] for box in names)


def test_on_a_phone_the_legend_and_the_time_bars_name_every_experiment(phone):
    assert all(on_screen(phone.locator(where), name) for where in ("#legend", "#time") for name in NAMES)


def test_on_a_phone_a_long_prompt_shows_its_end(phone):
    prompt = phone.locator(".prompt")
    frame, (question,) = prompt.evaluate("box => box.getBoundingClientRect().toJSON()"), on_screen(prompt, QUESTION)
    assert frame["top"] <= question["top"] and question["bottom"] <= frame["bottom"]
    assert prompt.evaluate("box => box.scrollHeight > box.clientHeight")


def test_a_chart_zooms_and_pans_by_keyboard(desktop):
    chart = figure(desktop, "Reward")
    whole = x_range(chart)
    desktop.locator("#legend button").last.focus()
    desktop.keyboard.press("Tab")
    desktop.keyboard.press("+")
    low, high = x_range(chart)
    assert high - low == pytest.approx((whole[1] - whole[0]) / 2)
    desktop.keyboard.press("ArrowRight")
    assert x_range(chart)[0] > low
    desktop.keyboard.press("0")
    assert x_range(chart) == whole


def test_a_chart_zooms_by_a_pinch_and_by_a_tap(phone):
    chart = figure(phone, "Reward")
    chart.evaluate("figure => figure.scrollIntoView({block: 'center'})")
    whole, box = x_range(chart), chart.locator(".nsewdrag").bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    session = phone.context.new_cdp_session(phone)
    for kind, half in [("touchStart", 20), ("touchMove", 50), ("touchMove", 80), ("touchEnd", None)]:
        points = [{"x": x + side * half, "y": y, "id": side + 1} for side in (-1, 1)] if half else []
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    low, high = x_range(chart)
    assert high - low == pytest.approx((whole[1] - whole[0]) / 4, rel=0.05)
    chart.get_by_label("Reset zoom").tap()
    assert x_range(chart) == whole
    chart.get_by_label("Zoom in").tap()
    assert x_range(chart)[0] > whole[0]


def test_a_zoom_outlasts_hiding_a_line_and_a_double_click_ends_it(desktop):
    chart = figure(desktop, "Reward")
    chart.evaluate("figure => figure.scrollIntoView({block: 'center'})")
    whole, box = x_range(chart), chart.locator(".nsewdrag").bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    desktop.mouse.move(x - 60, y - 40), desktop.mouse.down(), desktop.mouse.move(x, y, steps=3), desktop.mouse.up()
    desktop.wait_for_function("low => document.querySelector('.chart').layout.xaxis.range[0] > low", arg=whole[0])
    zoomed = x_range(chart)
    desktop.locator("#legend button").last.click()
    assert x_range(chart) == zoomed and chart.locator(".scatterlayer .trace").count() == 2 + 2
    desktop.locator("#legend button").last.click()
    desktop.wait_for_selector(DRAWN)
    chart.locator(".nsewdrag").dblclick(force=True)
    assert x_range(chart) == whole


def test_a_fork_is_explained_beside_the_samples(single_page):
    assert re.search(r"fork\W+One of .* most uncertain tokens", single_page.locator("#samples").inner_text())


def test_pass_at_k_is_explained_wherever_it_is_shown(single_page):
    sections = single_page.locator("#runs, #charts section").filter(has_text="pass@").all_inner_texts()
    assert sections
    assert all("at least one of k completions" in text and "marker is above 0" in text for text in sections)


def test_whiskers_are_named_only_where_they_are_drawn(single_page, desktop):
    for page, drawn in ((single_page, True), (desktop, False)):
        assert bool(page.locator(".errorbar path").count()) == drawn
        assert ("Whiskers" in page.locator("main").inner_text()) == drawn


def test_a_warning_that_has_ended_does_not_read_as_a_passed_check(desktop):
    heading = desktop.locator("article h3", has_text="cut off").inner_text()
    assert "pass" not in heading and "warning" in heading and "no longer" in heading


def test_a_downloaded_chart_has_its_title_and_legend(desktop):
    # Plotly draws the picture from an SVG image, whose text can be read.
    desktop.evaluate(
        """() => {
          const make = URL.createObjectURL;
          URL.createObjectURL = (blob) => (blob.type.includes("svg") && (window.drawn = blob.text()), make(blob));
          const { set } = Object.getOwnPropertyDescriptor(HTMLImageElement.prototype, "src");
          Object.defineProperty(HTMLImageElement.prototype, "src", {
            set(url) {
              if (url.startsWith("data:image/svg")) window.drawn = decodeURIComponent(url);
              set.call(this, url);
            },
          });
        }"""
    )
    chart = figure(desktop, "Reward")
    chart.hover()
    with desktop.expect_download() as download:
        chart.locator("[aria-label^=Download]").click()
    assert download.value.path().read_bytes().startswith(b"\x89PNG")
    drawn = desktop.evaluate("window.drawn")
    assert all(f">{text}<" in drawn for text in ("Reward", *NAMES))


@pytest.mark.parametrize("log", ["metrics.jsonl", "eval.jsonl", "samples.jsonl", "run.json"])
def test_a_garbled_line_does_not_stop_the_report(log, tmp_path):
    run = scripted_run(tmp_path / "run", correct=rising, held_out=[0.2, 0.9])
    odd = dict.fromkeys(["reward/mean", "reward/correct/mean", "pass@1", "update/tokens", "tokens", "extra"], "?")
    lines = [b"\0" * 50, b'{"step": 3, "rew\xff', b"[1]", json.dumps({"step": 5, "changes": [7]} | odd).encode()]
    with (run / log).open("ab") as file:
        file.write(b"\n".join(lines) + b"\n")
    assert "held-out pass@1 went from 20.0% at step 0 to 90.0%" in write_report([run]).read_text("utf-8")
