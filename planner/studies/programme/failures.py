"""What failures and checkpoints make of a run: the best interval, the spares that pay, and the spread of its end."""

import math
import random
from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import lambertw, ndtri, pdtrc

from planner.mesh.job import Job
from planner.mesh.shards import ceil_div
from planner.sim.summary import DAY_S
from planner.spec.scenario import Scenario
from planner.studies.programme.failure_sim import ACCOUNTS, CalendarOutcome, Terms, play
from planner.workload.checkpoint import checkpoint_bytes, replica_gpus

STOPS = 20_000  # the most failures that are simulated for one answer
FEWEST_TRIALS = 20  # whole runs, for their percentiles to be read off
WINDOWS = 40
HOPELESS = 0.001  # the goodput below which a job is said never to finish
NEGLIGIBLE = 1e-13  # failures a second
PER_THOUSAND_GPU_DAYS = 3.8 / 8  # Llama 3's stops (arXiv 2407.21783)
LONGEST_INTERVAL_S = DAY_S  # replicas can also be lost together, which is not simulated
STORAGE_GB_PER_S = 1.0, 4.0, 2000.0  # assumed: for each node, at least, and at most
CURVE_GPUS, CURVE_POINTS = 2**20, 7  # of goodput against size
LEVELS = (np.arange(1001) + 0.5) / 1001


@dataclass(frozen=True)
class Exposure:
    """What a job stands to lose, and how often."""

    scenario: Scenario
    gpus: int
    replica_gpus: int
    state_bytes: int
    step_s: float
    work_s: float = math.inf
    slack: float = 1.0

    @classmethod
    def of(cls, job: Job, step_s: float, work_s: float, slack: float = 1.0) -> Self:
        return cls(job.scenario, job.mesh.gpus, replica_gpus(job), checkpoint_bytes(job), step_s, work_s, slack)

    @property
    def nodes(self) -> int:
        return ceil_div(self.gpus, self.scenario.system.node_gpus)

    @property
    def replicas(self) -> int:
        """Those that fail one at a time: replicas that share a node go down together."""
        if self.scenario.failures.recovery == "restart":
            return 1
        together = math.lcm(self.replica_gpus, self.scenario.system.node_gpus)
        return max(1, self.gpus // together)

    @property
    def storage_gb_per_s(self) -> float:
        per_node, least, most = STORAGE_GB_PER_S
        given = self.scenario.checkpoints.storage_gb_per_s or min(max(per_node * self.nodes, least), most)
        return min(given, self.gpus * self.scenario.system.nic_gbps / 8)

    def terms(self) -> Terms:
        failures, saving = self.scenario.failures, self.scenario.checkpoints
        given, usual = failures.per_thousand_node_days, PER_THOUSAND_GPU_DAYS * self.scenario.system.node_gpus
        rate = (usual if given is None else given) / 1000 / DAY_S * self.nodes
        storage_s, shard = self.state_bytes / self.storage_gb_per_s / 1e9, self.state_bytes / self.replica_gpus
        blocking, copy_s = saving.mode == "blocking", shard / saving.copy_gb_per_s / 1e9
        stall_s = copy_s + storage_s * blocking if saving.save_s is None else saving.save_s
        terms = Terms(
            replicas=self.replicas,
            replica_mtbf_s=self.replicas / rate if rate > NEGLIGIBLE else math.inf,
            step_s=self.step_s,
            interval_s=math.inf,
            stall_s=stall_s,
            write_s=0.0 if blocking else storage_s,
            restart_s=failures.restart_s + (storage_s if saving.load_s is None else saving.load_s),
            rejoin_s=failures.restart_s + shard / (self.scenario.system.nic_gbps / 8e-9),
            regroup_s=failures.regroup_s,
            spares=failures.spare_nodes or 0,
            repair_s=failures.repair_hours * 3600,
            slack=self.slack,
        )
        if failures.spare_nodes is None:
            terms = replace(
                terms, spares=spares_that_pay(rate, terms.repair_s, self.work_s, self.nodes / self.replicas)
            )
        steps = round((saving.interval_s or best_interval_s(terms)) / self.step_s)
        return replace(terms, interval_s=max(1, steps, math.ceil(terms.write_s / self.step_s)) * self.step_s)


def spares_that_pay(rate: float, repair_s: float, work_s: float, idled_nodes: float) -> int:
    """One more spare pays while the chance that it is needed, times the nodes that would idle, is over one.

    The chance is the mean over the run, which starts with no node in repair.
    """
    in_repair = rate * np.minimum(repair_s, work_s * LEVELS[25::50])
    most = int(in_repair[-1] + 10 * math.sqrt(in_repair[-1])) + 20
    return bisect_left(range(most), True, key=lambda spares: float(pdtrc(spares, in_repair).mean()) * idled_nodes <= 1)


def best_interval_s(terms: Terms) -> float:
    """The interval T that minimises (e^((T+C)/M) − 1) / T, for a stall of C and a rollback every M."""
    rate, spares = terms.replicas / terms.replica_mtbf_s, terms.spares
    in_repair = rate * terms.repair_s
    lacking = in_repair * (pdtrc(spares - 1, in_repair) if spares else 1) - spares * pdtrc(spares, in_repair)
    down = min(1.0, float(rate * terms.rejoin_s + lacking) / terms.replicas)  # the share of replicas, on average
    rollbacks_per_s = rate * down ** (terms.replicas - 1)
    if rollbacks_per_s < NEGLIGIBLE:
        return LONGEST_INTERVAL_S
    x = terms.stall_s * rollbacks_per_s
    scaled = math.sqrt(2 * x) if x < 1e-9 else 1 + float(lambertw(-math.exp(-1 - x)).real)  # W is singular at x = 0
    return min(scaled / rollbacks_per_s, LONGEST_INTERVAL_S)


class Spread(NamedTuple):
    """`shares` of the mean run's time, by account. `seconds` has the run's length at each of `LEVELS`, if it ends."""

    shares: dict[str, float]
    stops_per_s: float
    seconds: NDArray[np.float64] | None


def spread(terms: Terms, work_s: float, trials: int, seed: int) -> Spread:
    """As many whole runs as can be afforded. If few, each has so many failures that its end is normal."""
    rng = random.Random(seed)
    played = [play(terms, work_s, STOPS, rng)]
    while len(played) < trials and sum(run.effort for run in played) + played[-1].effort <= STOPS:
        played.append(play(terms, work_s, STOPS, rng))
    shares, stops_per_s = _rates(played)
    if shares["training"] < HOPELESS or not all(spent := [_to_the_end(run, work_s) for run in played]):
        return Spread(shares, stops_per_s, None)
    seconds = np.array([sum(each.values()) for each in spent])
    shares = {name: max(0.0, sum(each[name] for each in spent) / float(seconds.sum())) for name in ACCOUNTS}
    if len(played) >= min(trials, FEWEST_TRIALS):
        return Spread(shares, stops_per_s, np.quantile(seconds, LEVELS))
    longest = max(played, key=lambda run: run.stops)
    deviation_s = seconds.std(ddof=1) if len(played) > 4 else _deviation_s(longest, seconds.mean()) / shares["training"]
    unsure = math.sqrt(1 + seconds.mean() / sum(run.seconds for run in played))  # the mean is itself a sample's
    return Spread(shares, stops_per_s, np.maximum(work_s, seconds.mean() + deviation_s * unsure * ndtri(LEVELS)))


def _to_the_end(run: CalendarOutcome, work_s: float) -> dict[str, float]:
    """A run that was cut short goes on as its second half did, by when its spares had settled. Empty if hopeless."""
    if run.finished:
        return run.spent_s
    late = {name: run.spent_s[name] - run.halfway_s[name] for name in ACCOUNTS}
    if late["training"] < HOPELESS * sum(late.values()):
        return {}
    halves = (work_s - run.spent_s["training"]) / late["training"]
    return {name: run.spent_s[name] + halves * late[name] for name in ACCOUNTS}


def _deviation_s(run: CalendarOutcome, seconds: float) -> float:
    """Of the work that is done in that long, from how it differs between neighbouring windows of one run."""
    times, done = np.array([*run.marks, (run.seconds, run.spent_s["training"])]).T
    gains = np.diff(np.interp(np.linspace(0, run.seconds, WINDOWS + 1), times, done))
    return math.sqrt(np.mean(np.diff(gains) ** 2) / 2 * seconds * WINDOWS / run.seconds)


def steady_goodput(terms: Terms, seed: int, stops: int = STOPS) -> float:
    """The share of the calendar that becomes training, in a run that does not end."""
    if math.isinf(terms.replica_mtbf_s):
        return terms.interval_s / (terms.interval_s + terms.stall_s)
    return _rates([play(terms, math.inf, stops, random.Random(seed))])[0]["training"]


def _rates(runs: list[CalendarOutcome]) -> tuple[dict[str, float], float]:
    seconds = sum(run.seconds for run in runs)
    shares = {name: max(0.0, sum(run.spent_s[name] for run in runs) / seconds) for name in ACCOUNTS}
    return shares, sum(run.stops for run in runs) / seconds


def goodput_by_size(exposure: Exposure) -> dict[str, dict[int, float]]:
    """For each way to recover, the goodput of the job with fewer or more replicas at the same step time."""
    scenario, own = exposure.scenario, exposure.gpus // exposure.replica_gpus
    least = ceil_div(scenario.system.node_gpus, exposure.replica_gpus)
    counts = {round(count) for count in np.geomspace(least, max(CURVE_GPUS / exposure.replica_gpus, own), CURVE_POINTS)}
    sizes = [count * exposure.replica_gpus for count in sorted({own, *(n for n in counts if abs(n / own - 1) > 0.3)})]
    curves: dict[str, dict[int, float]] = {}
    for recovery in ("restart", "replica"):
        curves[recovery] = {}
        for gpus in sizes:
            spares = scenario.failures.spare_nodes
            changes = {"recovery": recovery, "spare_nodes": spares and round(spares * gpus / exposure.gpus)}
            other = replace(scenario, failures=scenario.failures.model_copy(update=changes))
            terms = replace(exposure, scenario=other, gpus=gpus, work_s=math.inf).terms()
            curves[recovery][gpus] = steady_goodput(terms, scenario.failures.seed, STOPS // 10)
    return curves
