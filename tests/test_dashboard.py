"""The dashboard's repairs and its tasks. No browser."""

import multiprocessing
import random

import pytest

import planner
from planner.cli.commands.dashboard import _first_page
from planner.views.dashboard import controls, tasks
from planner.views.dashboard.pages import Pages
from planner.views.dashboard.remedies import remedies
from planner.views.dashboard.shelf import LatestUsed
from planner.views.dashboard.state import State

SMALL = State("one-node").changed({"model.layers": 3})
SEARCH = {"query": State("composer-2.5").changed({"search.gap": 0.001}).query}


def remedy(state):
    """The label of the state's one remedy, and the state that it leads to."""
    ((label, address),) = remedies(Pages({}), state).items()
    return label, State.parse(address)


@pytest.mark.thorough
@pytest.mark.parametrize("view", ["overview", "serving"])
def test_a_marked_value_is_refused_and_its_repair_keeps_it(view):
    start = SMALL.changed({"inference.gpus": 2, "inference.precision": "nvfp4"}).in_view(view)
    rng, pages, tried = random.Random(0), Pages({}), 0
    for control in controls.contents(start, {}).values():
        marked = [option["value"] for option in control.options if controls.CONFLICT in option["label"]]
        for value in rng.sample(marked, min(2, len(marked))):
            state = controls.apply_edits(start, {control.key: value})
            with pytest.raises(planner.ScenarioError):
                pages.for_view(state)
            _, mended = remedy(state)
            assert pages.for_view(mended) and mended.changes[control.key] == value
            tried += 1
    assert tried >= 6


def test_a_repair_goes_on_until_the_job_fits():
    needed_gib = planner.simulate(SMALL.read({})).memory.needed_gib
    state = SMALL.changed({"cluster.memory_gib": round(0.7 * needed_gib), "training.precision": "mxfp8"})
    label, mended = remedy(state.changed({"cluster.system": "h100"}))
    assert "precision = fp8" in label and Pages({}).result(mended).fits
    assert not Pages({}).result(state.changed({"cluster.system": "h100", "training.precision": "fp8"})).fits


@pytest.mark.thorough
def test_a_wider_expert_shard_is_repaired_with_the_ep_that_fits():
    _, mended = remedy(State.parse("?scenario=composer-2.5").changed({"layout.expert_shard": 128}))
    assert mended.changes["layout.ep"] == "4" and Pages({}).result(mended).fits


def test_a_refusal_that_nothing_repairs_can_be_undone():
    assert remedy(SMALL.changed({"layout.epp": 2})) == ("Undo layout.epp", SMALL)


def test_the_command_opens_a_served_file_in_serving_and_keeps_its_settings_as_changes(tmp_path):
    (path := tmp_path / "served.toml").write_text('model = "qwen3-0.6b"\ncluster.system = "h100"\ninference.tp = 2')
    state, offered = _first_page(str(path), {"layout.ep": 2})
    assert Pages(offered).for_view(state) == planner.inference(path, {"layout.ep": 2})


def test_the_store_drops_what_has_been_unused_for_longest():
    store = LatestUsed(max_bytes=4)
    store.put("first", b"11")
    store.put("second", b"22")
    store.get("first")
    store.put("third", b"33")
    assert [store.get(key) for key in ("first", "second", "third")] == [b"11", None, b"33"]


def wait_until(work, ticket, is_there):
    for _ in range(1200):
        if is_there(reply := work.reply(ticket, 0.1)):
            return reply
    pytest.fail(f"it stayed at {reply}")


@pytest.mark.thorough
def test_the_queue_is_bounded_and_work_ends_with_its_process_or_when_nobody_asks(monkeypatch):
    monkeypatch.setitem(tasks.WORKERS_OF_LANE, "search", 1)
    monkeypatch.setattr(tasks, "MAX_WAITING", 1)
    work = tasks.Tasks(offered={}, first=State(), version="0")
    others = set(multiprocessing.active_children())

    def running_search(ticket):
        wait_until(work, ticket, lambda reply: not reply["progress"].startswith(("Waiting", "Starting")))
        (process,) = set(multiprocessing.active_children()) - others
        return process

    work.submit("first", "search", SEARCH)
    process = running_search("first")
    work.submit("second", "search", SEARCH)
    work.submit("third", "search", SEARCH)
    assert work.reply("second", 0)["progress"].startswith("Waiting")
    assert work.reply("third", 0) == {"failed": tasks.BUSY}

    process.kill()
    assert wait_until(work, "first", lambda reply: "progress" not in reply) == {"failed": tasks.KILLED}

    process = running_search("second")
    monkeypatch.setattr(tasks, "ABANDONED_AFTER_S", 0)
    assert work.reply("second", 120) == {"failed": tasks.ENDED} and not process.is_alive()
