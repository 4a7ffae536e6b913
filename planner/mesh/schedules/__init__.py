"""Pipeline schedules, one to a file. `base.py` says what a schedule has to state."""

from functools import lru_cache

from planner.files.errors import either, refuse
from planner.mesh.schedules.base import Schedule
from planner.mesh.schedules.dualpipe import DualPipe
from planner.mesh.schedules.dualpipe_v import DualPipeV
from planner.mesh.schedules.gpipe import GPipe
from planner.mesh.schedules.one_f_one_b import Interleaved, OneFOneB
from planner.mesh.schedules.zero_bubble import ZeroBubble
from planner.spec.scenario import Layout

SCHEDULES: dict[str, type[Schedule]] = {
    schedule.name: schedule for schedule in (OneFOneB, Interleaved, GPipe, ZeroBubble, DualPipe, DualPipeV)
}


@lru_cache(maxsize=4096)
def schedule_named(name: str, pp: int, vpp: int) -> Schedule:
    """A schedule for `pp` stages of `vpp` chunks each. `mesh.stages.check_pipeline` says whether it is legal."""
    if name not in SCHEDULES:
        raise refuse("layout.schedule", name, f"must be {either(SCHEDULES)}")
    return SCHEDULES[name](pp, vpp)


def schedule_of(layout: Layout) -> Schedule:
    """A layout's schedule: the one that it names, or else 1F1B, interleaved if a stage has several chunks."""
    default = Interleaved if layout.vpp > 1 else OneFOneB
    return schedule_named(layout.schedule or default.name, layout.pp, layout.vpp)
