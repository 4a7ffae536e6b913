"""A library user's threads."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import planner
from planner.sim import step


def test_a_simulation_that_is_held_up_holds_up_no_other(monkeypatch):
    scenario = planner.load("one-node", {"model.layers": 2})
    inside, release = threading.Event(), threading.Event()
    cached = step.Simulation.microbatches
    compute = cached.func

    def held_the_first_time(simulation):
        if not inside.is_set():
            inside.set()
            release.wait()
        return compute(simulation)

    monkeypatch.setattr(cached, "func", held_the_first_time)
    with ThreadPoolExecutor(2) as threads:
        try:
            held = threads.submit(planner.simulate, scenario)
            assert inside.wait(60)
            other = threads.submit(planner.simulate, scenario).result(60)
        finally:
            release.set()
    assert held.result().step == other.step


def test_no_module_takes_the_cached_property_that_has_a_lock():
    for path in Path(planner.__file__).parent.rglob("*.py"):
        text = path.read_text(encoding="utf-8")
        if "cached_property" in text and path.name != "cached.py":
            assert "from planner.spec.cached import cached_property" in text, path
