"""What each suspect would do to each run: simulated at a few sizes, and interpolated between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.interpolate import PchipInterpolator

from planner.files.errors import ScenarioError
from planner.sim.result import Result
from planner.sim.simulate import simulate
from planner.spec.loading.scenario import changed
from planner.studies.common.progress import CountCallback, ignore_count
from planner.studies.common.workers import parallel_map
from planner.studies.diagnosis.links import LinkTests
from planner.studies.diagnosis.suspects import Suspect
from planner.studies.diagnosis.trace import predicted_parts
from planner.studies.step.advice_result import Changes

FINE_SIZES = 240

Array = NDArray[np.float64]


class Faulted(NamedTuple):
    """A job with a fault. One that cannot have the fault has no `changes`."""

    changes: Changes
    step_s: float
    simulated: Result


@dataclass(frozen=True)
class Response:
    """Each array has a row for each of `sizes`.

    `steps_s` has a column for each run, `parts_s` each run's `Parts`, and `link_speeds` how fast each tested link
    would look against a system with this fault.
    """

    suspect: Suspect
    sizes: Array
    steps_s: Array
    parts_s: Array
    link_speeds: Array


def with_fault(suspect: Suspect, healthy: Result, size: float) -> Faulted:
    unchanged = Faulted({}, healthy.step.time_s, healthy)
    changes = suspect.changes(healthy, size)
    if not changes:
        return unchanged
    try:
        simulated = simulate(changed(healthy.scenario, suspect.simulated_changes(healthy, size)))
    except ScenarioError:  # such as a kernel that this GPU lacks
        return unchanged
    if suspect.cause == "settings" and healthy.fits and not simulated.fits:  # but the run did fit
        return unchanged
    return Faulted(changes, suspect.step_s(healthy, simulated), simulated)


def _at_each_size(case: tuple[Suspect, Result]) -> list[Faulted]:
    suspect, healthy = case
    return [with_fault(suspect, healthy, size) for size in suspect.sizes]


def responses(
    suspects: Sequence[Suspect],
    healthy: Sequence[Result],
    tests: LinkTests,
    progress: CountCallback = ignore_count,
    parallel: bool = False,
) -> list[Response]:
    cases = list(product(suspects, healthy))
    done = []
    for faulted in parallel_map(_at_each_size, cases) if parallel else map(_at_each_size, cases):
        done.append(faulted)
        progress(len(done), len(cases))
    runs = len(healthy)
    return [_response(suspect, done[i * runs : (i + 1) * runs], tests) for i, suspect in enumerate(suspects)]


def _response(suspect: Suspect, by_run: list[list[Faulted]], tests: LinkTests) -> Response:
    by_size = list(zip(*by_run, strict=True))
    sizes = np.array(suspect.sizes, dtype=float)
    fine = np.geomspace(sizes[0], sizes[-1], FINE_SIZES) if len(sizes) > 1 else sizes

    def interpolated(values: ArrayLike) -> Array:
        known = np.array(values, dtype=float)
        if len(sizes) == 1:
            return known
        return np.asarray(PchipInterpolator(sizes, known)(fine)) if known.size else np.zeros((len(fine), 0))

    systems = [next((run for run in runs if run.changes), runs[0]).simulated.scenario.system for runs in by_size]
    return Response(
        suspect,
        sizes=fine,
        steps_s=interpolated([[run.step_s for run in runs] for runs in by_size]),
        parts_s=interpolated([[predicted_parts(run.simulated) for run in runs] for runs in by_size]),
        link_speeds=interpolated([[link.speed for link in tests.against(system)] for system in systems]),
    )
