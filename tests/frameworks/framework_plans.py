"""Scenarios to export, and the job that an export says it launches."""

import planner
from planner.spec.loading.scenario import parse_settings
from planner.studies.frameworks.nearest_plan import plan_launch
from planner.views.export import render_export
from planner.workload.legality import legal_job


def plan(source, settings=""):
    """A shipped scenario, or a model on 32 H100, with space-separated settings."""
    base = {"cluster": {"system": "h100", "gpus": 32}, "training": {"seq_len": 4096, "global_batch": 128}}
    named = source.startswith(("composer", "one-node"))
    return planner.load(source if named else base | {"model": source}, parse_settings(settings.split()))


def exported(scenario, to):
    """The file, and the job whose result the export's JSON gives for it."""
    tree = render_export(plan_launch(scenario, to)).to_dict()
    launched = tree["nearest"] or tree
    return tree["text"], legal_job(planner.load(launched["result"]["scenario"]))


def our_groups(job, axis):
    group = job.mesh.groups[axis]
    return [group.members(rank) for rank in range(job.mesh.gpus) if group.first(rank) == rank]
