"""A calibrated profile's anchors: how near a job is to those measured runs, and the interval that it gets there."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from planner.mesh.job import Job
from planner.sim.diagnostics.evidence import GPU_FIGURES
from planner.spec.loading.profiles import shipped_table
from planner.spec.stack import Switches
from planner.spec.system import Anchor
from planner.workload.totals import count_params

SITES_FILE = "scenarios/fitted/sites.toml"
# Among the published runs, those of one model, GPU and stack say next to nothing of another's.
MUST_MATCH = ("model", "gpu", "stack")
LEAST_RATIO = 1e-9  # of a predicted time to a measured one, so that an error of -1 has a log


class Narrowing(NamedTuple):
    """How the interval's half-width, in log, changes near an anchor.

    At the anchor it is the share `near` of the usual one, plus `miss` times the log error that the profile still has
    on its anchors. Away from it, it returns to the usual one over a distance of about `reach`.
    """

    near: float
    miss: float
    reach: float

    def half_width(self, usual: Any, distance: Any, missed_by: Any) -> Any:
        """Each argument is a number, or in a fit an array of them."""
        closeness = math.e ** (-distance / self.reach)
        return (1 - closeness) * usual + closeness * (self.near * usual + self.miss * missed_by)


def shipped_narrowing() -> Narrowing:
    return Narrowing(**shipped_table(SITES_FILE)["narrowing"])


def anchor(job: Job, name: str = "", error: float = 0.0) -> Anchor:
    """A job as it is compared with others. Profiles store these names, so add to them but change none."""
    scenario = job.scenario
    system, layout, training = scenario.system, scenario.layout, scenario.training
    params = count_params(scenario.model)
    labels = {
        "model": f"{params.total / 1e9:.3g}b parameters, {params.active / 1e9:.3g}b active",
        "gpu": " ".join([system.like, *(f"{getattr(system, key):g}" for key in GPU_FIGURES)]),
        "stack": scenario.stack.like,
        "network": system.network if scenario.cluster.gpus > system.gpus_per_domain else "none",
        "optimizer": scenario.optimizer.name,
        "sharding": layout.sharding,
        "schedule": layout.schedule if layout.pp > 1 else "none",
        "precision": training.precision,
        "recompute": training.recompute,
        "routing": training.routing,
        **{key: getattr(scenario.stack, key) for key in Switches.model_fields},
    }
    sizes = {
        "gpus": scenario.cluster.gpus,
        "nic_gbps": system.nic_gbps,
        "nvlink_gb_per_s": system.nvlink_gb_per_s,
        "oversubscription": system.oversubscription,
        "seq_len": training.seq_len,
        "micro_batch": training.micro_batch,
        "microbatches": job.microbatches,
        "dense_shard": job.mesh.size("dense_shard"),
        **{key: getattr(layout, key) for key in ("tp", "cp", "pp", "ep")},
    }
    return Anchor(id=name, error=error, labels={key: str(value).lower() for key, value in labels.items()}, sizes=sizes)


def distance(job: Anchor, run: Anchor) -> float:
    """Another switch counts as 1, and so does twice or half of a size. They add as the sides of a right angle do."""
    if _mismatches(job, run):
        return math.inf
    switches = sum(job.labels.get(key) != label for key, label in run.labels.items())
    doublings = [math.log2(job.sizes[key] / size) for key, size in run.sizes.items() if key in job.sizes]
    return math.sqrt(switches + sum(each**2 for each in doublings))


def _mismatches(job: Anchor, run: Anchor) -> list[str]:
    return [key for key in MUST_MATCH if job.labels[key] != run.labels.get(key)]


def narrowed(factor: float, job: Job) -> float:
    """The factor of a job's interval, given its usual one. A run that the profile misses by much makes it wider."""
    runs = job.scenario.system.anchors
    if not runs:
        return factor
    ours = anchor(job)
    nearest = min(distance(ours, run) for run in runs)
    if nearest == math.inf:
        return factor
    return math.exp(shipped_narrowing().half_width(math.log(factor), nearest, _mean_miss(runs)))


def _mean_miss(runs: Sequence[Anchor]) -> float:
    return sum(abs(math.log(max(LEAST_RATIO, 1 + run.error))) for run in runs) / len(runs)


def warnings(job: Job) -> Iterator[str]:
    if runs := job.scenario.system.anchors:
        ours = anchor(job)
        if fewest := min((_mismatches(ours, run) for run in runs), key=len):
            what = " and ".join(fewest).replace("gpu", "GPU")
            yield (
                f"The profile was calibrated to runs of another {what}, so the interval is not narrowed, and the step "
                "time may be no better than the shipped profile's."
            )
