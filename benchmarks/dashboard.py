"""How soon the dashboard shows a change, in Chromium. Run with `make bench-dashboard` on an idle machine."""

import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import psutil
from playwright.sync_api import BrowserContext, Page, sync_playwright

TARGET_MS = 500
UNDER_LOAD_TARGET_MS = 1000
# Minutes of work.
SLOW_PLAN = 'extends = "composer-2.5"\n' + 32 * (
    "[[phase]]\ncluster.gpus = 2048\ntraining.global_batch = 3840\ntraining.micro_batch = 1\nrl.tasks = 100_000\n"
)
TABS = ("overview", "timeline", "optimizer", "mesh", "network")
# (control, option). Each leads to a scenario that the server has not seen.
CHANGES = [
    ("training-seq_len", "16,384"),
    ("layout-expert_shard", "64"),
    ("training-precision", "bf16"),
    ("layout-cp", "4"),
    ("training-micro_batch", "2"),
    ("cluster-system", "gb300"),
    ("cluster-gpus", "1,024"),
    ("layout-ep", "16"),
    ("training-seq_len", "65,536"),
]
# Times from the click on an option to the first frame after the page is drawn, and after its slow part is drawn.
STOPWATCH = """() => {
  const until = (attribute) => new Promise((done) => {
    document.addEventListener("pointerdown", (click) => new MutationObserver((_, observer) => {
      observer.disconnect();
      requestAnimationFrame(() => setTimeout(() => done(performance.now() - click.timeStamp)));
    }).observe(document.body, { attributeFilter: [attribute], subtree: true }), { once: true, capture: true });
  });
  window.elapsed = { page: until("data-drawn"), later: until("aria-busy") };
}"""
# The tabs that have a slow part, which is drawn after the rest of the page.
SLOW_PARTS = {"overview": "advice", "timeline": "timeline", "optimizer": "chart of widths"}
ZOOM = """async (end) => {
  const start = performance.now();
  await Plotly.relayout("plot-streams", { "xaxis.range": [0, end] });
  await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  return performance.now() - start;
}"""


def change_ms(page: Page, control: str, label: str, parts: list[str]) -> dict[str, float]:
    """Choose an option of a control. Returns the time until each of the stopwatch's `parts` was drawn."""
    page.click(f"#control-{control}")
    option = page.get_by_role("option", name=label, exact=True)
    option.hover()
    page.evaluate(STOPWATCH)
    option.click()
    elapsed = {part: page.evaluate(f"elapsed.{part}") for part in parts}
    if page.locator("#problem").count():
        sys.exit(page.inner_text("#problem"))
    return elapsed


def visit(page: Page, address: str) -> None:
    page.goto(address)
    page.wait_for_selector("body[data-drawn]:not(:has([aria-busy=true]))")


def show(label: str, times_ms: Sequence[float], target_ms: int | None = None) -> None:
    """Print the median and the worst time. The target is for the worst."""
    line = f"{label:<42}{statistics.median(times_ms):>8.0f}{max(times_ms):>8.0f}"
    if target_ms is not None:
        line += f"  target: at most {target_ms}"
        if max(times_ms) > target_ms:
            line += "  MISSED"
    print(line, flush=True)


def measure(page: Page, address: str) -> None:
    print(f"{'a control changed, by tab (ms)':<42}{'median':>8}{'worst':>8}")
    for number, tab in enumerate(TABS, 1):
        visit(page, f"{address}?scenario=composer-2.5&training.tokens={number}T&view={tab}")
        parts = ["page"]
        if tab in SLOW_PARTS:
            parts.append("later")
        timings = [change_ms(page, control, label, parts) for control, label in CHANGES]
        show(tab, [timing["page"] for timing in timings], TARGET_MS)
        if tab in SLOW_PARTS:
            show(f"  until its {SLOW_PARTS[tab]} has followed", [timing["later"] for timing in timings])

    visit(page, f"{address}?scenario=composer-2.5-256k&view=timeline")
    zoom_times_ms = [page.evaluate(ZOOM, end_s) for end_s in (40, 20, 10, 5, 2, 1, 0.1)]
    show("zooming the timeline of composer-2.5-256k", zoom_times_ms)


def measure_under_load(context: BrowserContext, page: Page, address: str) -> None:
    visit(page, f"{address}?scenario=composer-2.5&training.tokens=9T&view=network")
    with context.new_page() as slow:
        slow.goto(f"{address}?scenario=slow.toml&view=plan")
        slow.wait_for_selector("#busy")
        page.bring_to_front()
        times_ms = [change_ms(page, control, label, ["page"])["page"] for control, label in CHANGES]
        if slow.locator("h1").count():
            sys.exit("The slow plan was over too soon.")
    show("network, beside another tab's slow plan", times_ms, UNDER_LOAD_TARGET_MS)

    times_ms = []
    for number, after_s in enumerate((0.1, 0.5, 1, 2, 4)):
        visit(page, f"{address}?scenario=composer-2.5&view=search&search.gap=0.001&search.budget={1000 + number}")
        page.click("#search-button")
        page.wait_for_timeout(1000 * after_s)
        start_s = time.perf_counter()
        page.get_by_role("button", name="Stop").click()
        page.wait_for_function("document.getElementById('progress')?.textContent == 'The search was stopped.'")
        times_ms.append(1000 * (time.perf_counter() - start_s))
    show("Stop, 0.1 to 4 s into a search", times_ms, UNDER_LOAD_TARGET_MS)


def measure_all(server: subprocess.Popen[str]) -> None:
    address = re.search(r"http://[\d.:]+/", server.stdout.readline())[0]
    with sync_playwright() as playwright:
        path = os.environ.get("PLANNER_CHROMIUM") or shutil.which("chromium")
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])
        print(f"Chromium {browser.version}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
        context = browser.new_context(viewport={"width": 1280, "height": 800})
        context.set_default_timeout(120_000)
        page = context.new_page()
        measure(page, address)
        measure_under_load(context, page, address)
    processes = [psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)]
    resident_mb = sum(process.memory_info().rss for process in processes) / 1e6
    print(f"Afterwards the server has {len(processes)} processes, and at most {resident_mb:,.0f} MB.")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        slow_plan = Path(folder, "slow.toml")
        slow_plan.write_text(SLOW_PLAN)
        command = [sys.executable, "-m", "planner", "dashboard", str(slow_plan), "--port", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                measure_all(server)
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
