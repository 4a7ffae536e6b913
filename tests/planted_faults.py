"""Small jobs in three layouts each, faults to plant in them, and the noise of real measurements.

`python tests/planted_faults.py [SEED]` prints the rates that docs/diagnose.md gives.
"""

import math
import random
import sys
from collections import defaultdict
from functools import cache
from statistics import fmean, geometric_mean
from typing import NamedTuple

import planner
from planner.studies.accuracy.data.training_runs import read_runs
from planner.studies.diagnosis.diagnose import diagnose_inputs
from planner.studies.diagnosis.inputs import Inputs, TimedRun
from planner.studies.diagnosis.links import LinkTests
from planner.studies.diagnosis.responses import responses
from planner.studies.diagnosis.result import RunGap
from planner.studies.diagnosis.settings import setting_suspects
from planner.studies.diagnosis.suspects import machine_suspects
from planner.studies.diagnosis.weighing import Evidence, weigh

VISIBLE = 1.3  # a fault is planted only where it slows some layout by this much
DENSE = {"layers": 4, "hidden": 4096, "heads": 32, "kv_heads": 8, "ffn": 14336, "vocab": 32000}
MOE = DENSE | {"experts": 32, "top_k": 4, "expert_ffn": 2048}
FEW_EXPERTS = DENSE | {"experts": 8, "top_k": 2, "expert_ffn": 8192}


def job(model, system, stack, seq_len, batch):
    """Eight GPUs in two nodes, so that simulating every rank is quick."""
    cluster = {"system": system, "gpus": 8, "gpus_per_domain": 4}
    training = {"seq_len": seq_len, "global_batch": batch}
    return {"model": model, "cluster": cluster, "training": training, "stack": {"name": stack}}


def layout(micro_batch, **keys):
    return {"training.micro_batch": micro_batch} | {f"layout.{key}": value for key, value in keys.items()}


# In each, one layout leans on the network, one has small kernels, and one has large ones.
JOBS = {
    "dense, Megatron": (
        job(DENSE, "h100", "megatron", 4096, 32),
        [layout(1, sharding="fsdp"), layout(1, tp=4, sharding="zero1"), layout(4, sharding="zero1")],
    ),
    "32 experts, Megatron": (
        job(MOE, "h100", "megatron", 4096, 32),
        [
            layout(2, ep=8, sharding="zero1"),
            layout(1, tp=2, ep=4, pp=2, sharding="zero1"),
            layout(4, pp=2, sharding="zero1"),
        ],
    ),
    "8 experts, torchtitan": (
        job(FEW_EXPERTS, "a100-80gb", "torchtitan", 2048, 32),
        [layout(2, ep=8), layout(1, tp=4, ep=4), layout(4, dense_shard=4, expert_shard=4)],
    ),
}
# These were added after the priors and the form of the errors had been chosen, and are only a check.
OTHER_JOBS = {
    "dense, torchtitan": (
        job(DENSE, "b200", "torchtitan", 8192, 32),
        [layout(1), layout(1, tp=4), layout(4, dense_shard=4)],
    ),
    "8 experts, Megatron": (
        job(FEW_EXPERTS, "h200", "megatron", 4096, 64),
        [
            layout(2, ep=8, sharding="zero1"),
            layout(1, tp=4, ep=4, sharding="zero1"),
            layout(4, ep=2, sharding="zero1"),
        ],
    ),
    "32 experts, torchtitan": (
        job(MOE, "h100", "torchtitan", 4096, 32),
        [layout(2, ep=8), layout(1, tp=2, ep=4), layout(4, dense_shard=4, expert_shard=4)],
    ),
}


def faults(scenario):
    """Each cause at several sizes, and through keys that the diagnosis does not fit as well as those that it does."""
    system, tuning = scenario.system, scenario.stack.tuning
    kernels = ("gemm", "expert", "attention")
    return {
        "network": [
            *({"cluster.nic_gbps": system.nic_gbps / times} for times in (2.7, 7)),
            *({"simulation.slow_nics": {5: speed}} for speed in (0.3, 0.12)),
            {f"cluster.networks.infiniband.{rate}": 0.22 for rate in ("ring_rate", "peer_rate")},
        ],
        "routing": [
            {"training.routing": 2.7},
            {"training.routing": "untrained"},
            *({"simulation.hot_expert": load} for load in (3.7, 7.5)),
        ],
        "host": [
            *({"stack.tuning.launch_us": tuning.launch_us * times} for times in (2.2, 3.5, 7)),
            {"cluster.host_speed": 0.3},
            {"stack.tuning.pass_overhead_us": 40_000},
        ],
        "clock": [
            *({"cluster.sustained_clock": system.sustained_clock * share} for share in (0.68, 0.52)),
            {"cluster.bf16_tflops": system.bf16_tflops * 0.58},
            {f"stack.tuning.{kind}_efficiency": getattr(tuning, f"{kind}_efficiency") * 0.62 for kind in kernels},
        ],
        "straggler": [{"simulation.slow_gpus": {rank: speed}} for rank, speed in ((1, 0.66), (6, 0.5), (3, 0.35))],
    }


def simulated(name, fault=None):
    """Each layout's result. A layout without EP has no expert whose load could hold it up."""
    base, layouts = (JOBS | OTHER_JOBS)[name]
    fault = fault or {}
    of_routing = any("routing" in key or "hot_expert" in key for key in fault)
    return [
        planner.simulate(planner.load(base, keys | ({} if of_routing and "layout.ep" not in keys else fault)))
        for keys in layouts
    ]


class Case(NamedTuple):
    job: str
    cause: str | None
    fault: dict
    results: list


@cache
def healthy(name):
    return simulated(name)


@cache
def job_responses(name):
    results = healthy(name)
    suspects = machine_suspects(results) + setting_suspects(arguments_are_logged=False)
    return responses(suspects, results, LinkTests([], results[0].scenario.system, []))


@cache
def cases(names):
    found = []
    for name in names:
        found.append(Case(name, None, {}, healthy(name)))
        for cause, its_faults in faults(healthy(name)[0].scenario).items():
            for fault in its_faults:
                try:
                    results = simulated(name, fault)
                except planner.ScenarioError:  # an expert cannot be that hot in this model
                    continue
                pairs = zip(results, healthy(name), strict=True)
                if max(slow.step.time_s / usual.step.time_s for slow, usual in pairs) >= VISIBLE:
                    found.append(Case(name, cause, fault, results))
    return found


@cache
def published_sweeps():
    """The published runs of each job that was timed in several layouts."""
    sweeps = defaultdict(list)
    for run in read_runs():
        if run.sweep and "time" in run.score:
            sweeps[run.sweep].append(run)
    return dict(sweeps)


def is_reliable(run):
    """scenarios/measured/README.md cautions against these."""
    keys = run.scenario.layout
    return not (run.id.startswith("ultrascale") and (keys.pp > 1 or keys.tp > 8))


@cache
def published_errors():
    """Our real errors, as factors, on the first few layouts of each sweep that has three."""
    sweeps = [list(filter(is_reliable, runs))[:4] for runs in published_sweeps().values()]
    return [
        [run.measured.step_time_s / planner.simulate(run.scenario).step.time_s for run in runs]
        for runs in sweeps
        if len(runs) >= 3
    ]


def timing_noise(generator):
    return [math.exp(generator.gauss(0, 0.03)) for _ in range(3)]


def whole_errors(generator):
    """Our errors on three layouts of one published sweep."""
    return generator.sample(generator.choice(published_errors()), 3)


def pair_errors(generator):
    """The same without the level that they share, so that each pair's ratio errs as a real pair's does."""
    errors = whole_errors(generator)
    return [error / geometric_mean(errors) for error in errors]


def rankings(noise, draws, seed, jobs):
    """The planted cause, or None for healthy runs, and the causes that were listed, for each draw of each case."""
    generator = random.Random(seed)
    for case in cases(tuple(jobs)):
        for _ in range(draws if case.cause else 5 * draws):
            trials = zip(case.results, noise(generator), healthy(case.job), strict=True)
            runs = [RunGap("", result.step.time_s * error, predicted) for result, error, predicted in trials]
            yield case.cause, [fit.suspect.cause for fit in weigh(Evidence(runs), job_responses(case.job)).fits]


def rates(noise, draws, seed=0, jobs=JOBS):
    """How often the planted cause came first, in all and by cause, or among the first two; and healthy got none."""
    hits = defaultdict(list)
    for cause, listed in rankings(noise, draws, seed, jobs):
        if cause is None:
            hits["healthy"].append(not listed)
            continue
        hits["first"].append(cause in listed[:1])
        hits["first two"].append(cause in listed[:2])
        hits[cause].append(cause in listed[:1])
    return {name: fmean(found) for name, found in hits.items()}


def diagnosed_sweep(name):
    """Of its first three layouts."""
    runs = [TimedRun(run.id, run.scenario, run.measured.step_time_s) for run in published_sweeps()[name][:3]]
    return diagnose_inputs(Inputs(runs), {})


if __name__ == "__main__":
    print(len(published_errors()), "sweeps give the noise")
    for jobs in (JOBS, OTHER_JOBS):
        print(sum(case.cause is not None for case in cases(tuple(jobs))), "faults in:", "; ".join(jobs))
        for noise in (timing_noise, pair_errors, whole_errors):
            found = rates(noise, 20, int(sys.argv[1]) if sys.argv[1:] else 0, jobs)
            print(noise.__name__, {name: round(rate, 2) for name, rate in found.items()}, flush=True)
    for name in published_sweeps():
        found = diagnosed_sweep(name)
        causes = [f"{cause.cause} {cause.chance:.0%}" for cause in found.causes]
        print(name, found.verdict, causes, f"other {found.chance_other:.0%}", flush=True)
