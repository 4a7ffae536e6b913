"""What nccl-tests logs and traces say by themselves, when there is no step time to explain."""

from collections.abc import Mapping
from typing import Any

from planner.files.errors import ScenarioError
from planner.spec.loading.scenario import read_scenario
from planner.spec.system import System
from planner.studies.accuracy.data.user_measurements import UserMeasurements
from planner.studies.diagnosis.inputs import Inputs
from planner.studies.diagnosis.links import LinkTests
from planner.studies.diagnosis.result import Diagnosis, TraceGap

ANY_JOB = "one-node"  # only its cluster is used


def diagnosis(inputs: Inputs, overrides: Mapping[str, Any]) -> Diagnosis:
    notes = list(inputs.notes)
    links = []
    if inputs.collectives:
        system = _system(inputs, overrides)
        links = LinkTests(inputs.collectives, system, notes).against(system)
        notes.append(f"The links are compared with those of {system.like}, at {system.nic_gbps:g} Gb/s a GPU.")
    elif overrides and not inputs.meant:
        raise ScenarioError(f"{next(iter(overrides))} is set, but the files have no job to apply it to.")
    for trace in inputs.traces:
        if inputs.meant and trace.gpus not in (None, inputs.meant.cluster.gpus):
            notes.append(f"{trace.file} is of {trace.gpus:,} GPUs, and the job has {inputs.meant.cluster.gpus:,}.")
    traces = [TraceGap(trace) for trace in inputs.traces]
    return Diagnosis("no runs", None, None, [], None, [], [], links, traces, notes)


def _system(inputs: Inputs, overrides: Mapping[str, Any]) -> System:
    """The job's, or else the one that is set, or else the one whose GPU the logs name."""
    if inputs.meant:
        return inputs.meant.system
    name = overrides.get("cluster.system")
    if name is None:
        try:
            name = UserMeasurements(collectives=inputs.collectives).base_system(None)
        except ScenarioError:
            raise ScenarioError("The logs do not name one shipped system. Set cluster.system.") from None
    return read_scenario(ANY_JOB, {"cluster.system": name, **overrides}).system
