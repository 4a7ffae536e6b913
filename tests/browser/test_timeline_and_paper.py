"""The timeline's controls, and pages on a phone and on paper."""

import re
import subprocess
import sys

import pytest
from driving import LAYOUT_FAULTS, double_click, expect, visit

pytestmark = pytest.mark.thorough

JOB = ["cluster.gpus=32", "layout.pp=4", "model.layers=8", "training.tokens=1B"]
A4_WIDTH_PX = 190 / 25.4 * 96  # inside the margins
RANGES = "['streams', 'memory-over-time'].map((id) => document.getElementById('plot-' + id).layout.xaxis.range)"
MEMORY = "document.getElementById('plot-memory-over-time').data"
# Controls and legends that reach out of the window.
OUT_OF_REACH = """() => [...document.querySelectorAll(".tabs a, .button, .key span, .legend, select, .scroll")]
  .filter((e) => e.getBoundingClientRect().right > innerWidth + 1).map((e) => e.textContent)"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "run.html"
    settings = [f"--set={setting}" for setting in JOB]
    command = [sys.executable, "-m", "planner", "run", "one-node", *settings, "--no-advice", "--report", path]
    subprocess.run(command, check=True, capture_output=True)
    return path.as_uri()


def drag(page, plot, start, end):
    """Across a plot, between two shares of its width."""
    area = page.locator(f"#plot-{plot} .nsewdrag")
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    middle = box["y"] + box["height"] / 2
    page.mouse.move(box["x"] + start * box["width"], middle)
    page.mouse.down()
    page.mouse.move(box["x"] + end * box["width"], middle, steps=3)
    page.mouse.up()


def wait_for_both_ranges(page, condition):
    page.wait_for_function(f"{RANGES}.every(([start, end], _, both) => {condition} && end === both[0][1])")


def test_any_stage_opens_and_memory_follows_the_zoom(page, report):
    visit(page, report)
    (_, step_s), _ = page.evaluate(RANGES)
    drag(page, "streams", 0.1, 0.5)
    wait_for_both_ranges(page, f"start > 0 && end < {0.6 * step_s}")
    drag(page, "memory-over-time", 0.4, 0.6)
    wait_for_both_ranges(page, f"end - start < {0.1 * step_s}")
    (start, end), _ = page.evaluate(RANGES)
    times = page.evaluate(f"{MEMORY}[0].x")
    assert times[0] <= start and times[-1] >= end and all(start <= time <= end for time in times[1:-2])

    sizes = page.evaluate(f"{MEMORY}.map((part) => part.y)")
    assert page.locator("#streams option").all_text_contents() == [f"stage {stage}" for stage in range(4)]
    page.locator("#streams select").select_option("stage 1")
    page.wait_for_function(f"(old) => String({MEMORY}.map((part) => part.y)) !== String(old)", arg=sizes)
    assert page.evaluate(RANGES) == [[start, end]] * 2
    words = " ".join(
        page.evaluate("document.getElementById('plot-streams').data.slice(4).flatMap((row) => row.text[0])")
    )
    assert set(re.findall(r"layer (\d), (?:forward|backward), microbatch \d", words)) == {"2", "3"}
    assert ", hidden" in words and ", exposed" in words

    double_click(page, "streams")
    wait_for_both_ranges(page, f"start === 0 && end === {step_s}")


def test_a_report_is_drawn_again_to_fit_a4(page, report):
    visit(page, report)
    page.evaluate(f"""addEventListener("beforeprint", () => {{
      const right = (e) => e.getBoundingClientRect().right;
      window.printed = {{
        width: Math.max(...[...document.querySelectorAll(".main-svg, table, .card")].map(right)),
        faults: ({LAYOUT_FAULTS})(),
      }};
    }})""")
    assert page.pdf(format="A4").startswith(b"%PDF")
    printed = page.evaluate("printed")
    assert 0.9 * A4_WIDTH_PX < printed["width"] <= A4_WIDTH_PX + 1 and printed["faults"] == []
    page.wait_for_function("document.querySelector('#plot-streams .main-svg').getBoundingClientRect().width > 1000")


def assert_usable(page):
    """A table may scroll inside its panel."""
    scrolls = {f"cut off: {text}" for text in page.locator(".scroll").all_text_contents()}
    assert [fault for fault in page.evaluate(LAYOUT_FAULTS) if fault not in scrolls] == []
    assert page.evaluate(OUT_OF_REACH) == []


@pytest.mark.parametrize("width", [800, 390])
def test_a_report_and_the_dashboards_timeline_are_usable_on_a_narrow_screen(page, report, site, width):
    page.set_viewport_size({"width": width, "height": 800})
    visit(page, report)
    assert_usable(page)
    visit(page, f"{site}?scenario=one-node&view=timeline&{'&'.join(JOB)}")
    expect(page.locator("#streams select")).to_be_visible()
    assert_usable(page)
