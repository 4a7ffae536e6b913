"""Why measured runs differ from their predictions, and what to change."""

import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from planner.files.errors import ScenarioError, refuse
from planner.sim.simulate import simulate
from planner.spec.loading.scenario import changed
from planner.studies.common.progress import CountCallback, ignore_count
from planner.studies.diagnosis import without_runs
from planner.studies.diagnosis.inputs import Inputs, read_inputs
from planner.studies.diagnosis.links import LinkTests
from planner.studies.diagnosis.responses import responses, with_fault
from planner.studies.diagnosis.result import Cause, Diagnosis, Effect, Parts, RunGap, Trace, TraceGap
from planner.studies.diagnosis.settings import setting_suspects, unintended
from planner.studies.diagnosis.suspects import machine_suspects
from planner.studies.diagnosis.trace import predicted_parts
from planner.studies.diagnosis.weighing import Evidence, Fit, weigh
from planner.studies.step.advice import advice_on

FilePath = str | os.PathLike[str]

MAX_TRACE_MISMATCH = 1.5  # a traced step that is further than this from its run's is of something else


def diagnose(
    files: FilePath | Sequence[FilePath],
    overrides: Mapping[str, Any] | None = None,
    *,
    env: Mapping[str, object] | None = None,
    progress: CountCallback | None = None,
    parallel: bool = False,
) -> Diagnosis:
    """Set measured runs beside their predictions, and rank what could explain the gap.

    `files` are what `import_run` takes, measured runs, nccl-tests logs, PyTorch profiler traces, and at most one
    scenario: the job as it was meant. `overrides` apply to every run, and `env` gives the scripts' variables. With
    `parallel`, the simulations use every core.
    """
    paths = [Path(files)] if isinstance(files, str | os.PathLike) else [Path(file) for file in files]
    if not isinstance(overrides, Mapping | None):
        raise refuse("overrides", overrides, "must map dotted keys to values")
    inputs = read_inputs(paths, overrides or {}, env)
    return diagnose_inputs(inputs, overrides or {}, progress or ignore_count, parallel)


def diagnose_inputs(
    inputs: Inputs, overrides: Mapping[str, Any], progress: CountCallback = ignore_count, parallel: bool = False
) -> Diagnosis:
    if not inputs.has_measurements:
        problem = "The files have no step time to diagnose. Add a training log, measured runs or a profiler trace."
        raise ScenarioError(" ".join([problem, *inputs.notes]))
    if not inputs.runs:
        return without_runs.diagnosis(inputs, overrides)

    notes = list(inputs.notes)
    runs = [RunGap(run.id, run.measured_s, simulate(run.scenario)) for run in inputs.runs]
    healthy = [run.result for run in runs]
    focus = max(runs, key=lambda run: run.ratio)
    notes += _doubts(runs)
    tests = LinkTests(inputs.collectives, focus.result.scenario.system, notes)
    links = tests.against(focus.result.scenario.system)
    traces, traced_parts = _matched(inputs.traces, runs, notes)
    signs = _signs(focus, notes) if inputs.arguments_are_logged else frozenset()

    suspects = machine_suspects(healthy) + setting_suspects(inputs.arguments_are_logged)
    evidence = Evidence(runs, links, traced_parts, signs)
    weighed = weigh(evidence, responses(suspects, healthy, tests, progress, parallel))
    known = unintended(inputs.meant, runs, notes) if inputs.meant else []

    as_it_runs = focus.result
    if weighed.fits:
        _, suspect, size, _ = weighed.fits[0]
        as_it_runs = with_fault(suspect, focus.result, size).simulated
    return Diagnosis(
        verdict=weighed.verdict,
        chance_own_error=weighed.chance_own_error,
        chance_other=weighed.chance_other,
        runs=runs,
        focus=focus.id,
        causes=known + [_cause(fit, runs) for fit in weighed.fits],
        advice=advice_on(as_it_runs) if as_it_runs.fits else [],
        links=links,
        traces=traces,
        notes=notes,
    )


def _cause(fit: Fit, runs: Sequence[RunGap]) -> Cause:
    """Its words, changes and gain are for the run that it slows most."""
    chance, suspect, size, others = fit
    effects = []
    for run in runs:
        faulted = with_fault(suspect, run.result, size)
        effects.append(Effect(run.id, faulted.changes, faulted.step_s))
    run, effect = max(zip(runs, effects, strict=True), key=lambda pair: pair[1].predicted_s / pair[0].predicted_s)
    gain = effect.predicted_s / run.predicted_s - 1
    words = suspect.words(run.result, size)
    alternatives = [other.words(run.result, other_size) for other, other_size in others]
    check, fix = suspect.check, suspect.fix
    return Cause(suspect.cause, chance, words, effect.changes, check, fix, gain, run.id, effects, alternatives)


def _doubts(runs: Sequence[RunGap]) -> list[str]:
    notes = []
    if len({run.result.scenario.cluster.system for run in runs}) > 1:
        notes.append("The runs are on several systems, and a cause is taken to be common to all of them.")
    for run in runs:
        if not run.result.fits:
            notes.append(f"{run.id} ran, and we predict that it does not fit. Check its scenario's memory settings.")
    return notes


def _signs(run: RunGap, notes: list[str]) -> frozenset[str]:
    """The causes that a log itself points to."""
    scenario = run.result.scenario
    if scenario.system.network != "tcp" or not run.result.step.link_busy_s["nic"]:
        return frozenset()
    with_rdma = simulate(changed(scenario, {"cluster.network": "infiniband"}))
    gain = run.predicted_s / with_rdma.step.time_s - 1
    notes.append(f"The prediction allows for TCP sockets. RDMA at the same line rate would make it {gain:.0%} faster.")
    return frozenset({"network"})


def _matched(
    traces: Sequence[Trace], runs: Sequence[RunGap], notes: list[str]
) -> tuple[list[TraceGap], dict[int, list[Parts]]]:
    """Each trace beside its run's prediction, and the parts of the traces of each run, by its index.

    A trace is of the run with as many GPUs and the nearest step time. One without steps is scaled to that run's.
    """
    gaps = []
    parts: dict[int, list[Parts]] = defaultdict(list)
    for trace in traces:
        candidates = [i for i, run in enumerate(runs) if trace.gpus in (None, run.result.scenario.cluster.gpus)]
        if not trace.steps and len(candidates) == 1:
            scale = runs[candidates[0]].measured_s / trace.step_s
            trace = replace(trace, parts_s=Parts(*(scale * part_s for part_s in trace.parts_s)))
        elif not trace.steps:
            candidates = []
        mismatches = {i: abs(math.log(trace.step_s / runs[i].measured_s)) for i in candidates}
        index = min(candidates, key=lambda i: mismatches[i], default=None)
        if index is None or mismatches[index] > math.log(MAX_TRACE_MISMATCH):
            notes.append(f"{trace.file} matches no one run in its GPUs and step time, so it is not used as evidence.")
            gaps.append(TraceGap(trace))
            continue
        gaps.append(TraceGap(trace, runs[index].id, predicted_parts(runs[index].result)))
        parts[index].append(trace.parts_s)
    return gaps, parts
