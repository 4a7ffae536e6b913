"""What a user does to the dashboard, and what the tests read from it."""

import json
from contextlib import contextmanager

import pytest

expect = pytest.importorskip("playwright.sync_api", reason="no browser driver: install playwright").expect

TABS = (
    "Overview",
    "Timeline",
    "Optimizer",
    "Mesh",
    "Network",
    "Sensitivity",
    "Plan",
    "Serving",
    "Search",
    "Launch",
    "Diagnosis",
)
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 4,
    "hidden_size": 512,
    "num_attention_heads": 8,
    "intermediate_size": 2048,
    "vocab_size": 32000,
}
# Text that is cut off by its box or leaves its figure, and labels of one figure that overlap.
LAYOUT_FAULTS = """() => {
  const found = [], box = (element) => element.getBoundingClientRect();
  if (document.documentElement.scrollWidth > innerWidth) found.push("the page scrolls sideways");
  for (const e of document.querySelectorAll(".card, .scroll, .dash-dropdown-value, .dash-dropdown-value-item"))
    if (e.scrollWidth > e.clientWidth + 1) found.push(`cut off: ${e.textContent}`);
  for (const plot of document.querySelectorAll(".plot")) {
    const texts = [...plot.querySelectorAll("svg text")].filter((text) => box(text).width), frame = box(plot);
    texts.forEach((text, i) => {
      const a = box(text);
      if (Math.min(a.left - frame.left, frame.right - a.right, a.top - frame.top, frame.bottom - a.bottom) < -1)
        found.push(`${plot.id}: outside: ${text.textContent}`);
      for (const other of texts.slice(0, i)) {
        const b = box(other), across = Math.min(a.right, b.right) - Math.max(a.left, b.left);
        if (Math.min(across, Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top)) > 2)
          found.push(`${plot.id}: ${text.textContent} overlaps ${other.textContent}`);
      }
    });
  }
  return found;
}"""


def visit(page, address):
    page.goto(address)
    page.wait_for_selector("body[data-drawn]")


@contextmanager
def redrawn(page):
    before = page.get_attribute("body", "data-drawn")
    yield
    expect(page.locator("body")).not_to_have_attribute("data-drawn", before)


def control(page, key):
    return page.locator("#control-" + key.replace(".", "-"))


def choose(page, key, label):
    with redrawn(page):
        control(page, key).click()
        page.get_by_role("option", name=label, exact=True).click()


def follow(page, name):
    with redrawn(page):
        page.get_by_role("link", name=name, exact=True).first.click()


def upload(page, name, text):
    with redrawn(page):
        page.set_input_files("#upload input", {"name": name, "mimeType": "text/plain", "buffer": text.encode()})


def double_click(page, plot):
    """Plotly times the two clicks itself, and on a busy machine would take them for two single ones."""
    page.evaluate(f"document.getElementById('plot-{plot}')._context.doubleClickDelay = 60_000")
    page.locator(f"#plot-{plot} .nsewdrag").dblclick(force=True)


def bars(page, name):
    return page.evaluate(f"document.getElementById('plot-{name}').data[0].x")


def times(result):
    return [seconds for seconds in result["step"]["breakdown_s"].values() if seconds]


def run(cli, scenario, *settings):
    return json.loads(cli("run", scenario, "--json", *(word for s in settings for word in ("--set", s)))[1])


def type_keys(page, text):
    with redrawn(page):
        control(page, "others").fill(text)
        control(page, "others").press("Enter")


def downloaded(page, link):
    """The name and the text of the file that a click on the link gives."""
    with page.expect_download(timeout=120_000) as download:
        link.click()
    return download.value.suggested_filename, download.value.path().read_text()
