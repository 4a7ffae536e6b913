"""Slow work holds up no other tab, and ends when it is stopped or abandoned. benchmarks/dashboard.py has the times."""

import re
from pathlib import Path

import psutil
import pytest
from driving import choose, expect, visit
from processes import interrupted, started

pytestmark = pytest.mark.thorough

# Minutes of work, of which the tests wait for none.
PHASE = "[[phase]]\ncluster.gpus = 2048\ntraining.global_batch = 3840\ntraining.micro_batch = 1\nrl.tasks = 100_000\n"
SLOW_PLAN = 'extends = "composer-2.5"\n' + "".join(f"{PHASE}rl.turns = {30 + number}\n" for number in range(32))
ORDINARY = "?scenario=one-node&model.layers=3&view=network"


def address_of(server):
    return re.search(r"http://127\.0\.0\.1:\d+/", server.stdout.readline())[0]


def workers(server):
    """The children of the server's fork server."""
    return [worker for child in psutil.Process(server.pid).children() for worker in child.children()]


def begin_slow_plan(page, address):
    with page.expect_response(re.compile("/tasks/.*/page")):
        page.goto(address + "?scenario=slow.toml&view=plan")
    expect(page.locator("#busy")).to_be_visible()


def test_a_slow_page_holds_up_no_other_and_is_ended_once_nobody_wants_it(context, page):
    page.may_lose_requests = True
    Path("slow.toml").write_text(SLOW_PLAN)
    with started("dashboard", "slow.toml", "--port", "0") as server:
        address = address_of(server)
        with context.new_page() as slow:
            begin_slow_plan(slow, address)
            (busy,) = workers(server)
            visit(page, address + ORDINARY)
            assert slow.locator("h1").count() == 0
            choose(slow, "scenario", "one-node")
            busy.wait(120)

            begin_slow_plan(slow, address)
            before_closing = workers(server)
        assert any(psutil.wait_procs(before_closing, timeout=0.5)[0] for _ in range(240))

        assert interrupted(server) == (0, "")
        page.get_by_role("link", name="Mesh", exact=True).click()
        expect(page.locator("#failure")).to_contain_text("The server does not answer")


def test_stop_ends_this_tabs_search_alone_and_ctrl_c_ends_the_rest(context, page):
    with started("dashboard", "--port", "0") as server, context.new_page() as other:
        address = address_of(server)
        for tab in (other, page):
            visit(tab, address + "?scenario=composer-2.5&view=search&search.gap=0.001")
            tab.get_by_role("button", name="Run a search").click()
            expect(tab.locator("#progress")).not_to_have_text(re.compile("^(Starting|It chooses)"))
        running = workers(server)
        page.get_by_role("button", name="Stop").click()
        expect(page.locator("#progress")).to_have_text("The search was stopped.")
        assert sum(not worker.is_running() for worker in running) == 1
        status = other.inner_text("#progress")
        expect(other.locator("#progress")).not_to_have_text(status)
        expect(other.get_by_role("button", name="Stop")).to_be_visible()
        assert interrupted(server) == (0, "")
