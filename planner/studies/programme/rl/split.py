"""An RL phase: the trainer, the rollout fleet and the loop between them, at the split of GPUs that finishes soonest."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache

from planner.files.errors import ScenarioError, nearest, refuse
from planner.mesh.job import Job, legal_job
from planner.mesh.shards import ceil_div
from planner.sim.result import Result
from planner.sim.simulate import simulate
from planner.spec.programme import Rl
from planner.spec.scenario import Scenario
from planner.spec.values import divisors
from planner.studies.programme.rl.episodes import TAIL, as_served, teacher_s
from planner.studies.programme.rl.loop_sim import Loop, pace
from planner.studies.programme.rl.result import RlPhase, Split
from planner.studies.serving.inference import serve

ENVIRONMENTS = 1 / 16, 128  # in batches: the fewest and the most episodes in flight
MARGIN = 1.3  # episodes in flight, over the fewest that would keep the slower side busy if nothing varied
MOST_SPLITS = 7
TIE = 1.01  # steps closer than this differ by the loop's noise
NOT_FOR_ROLLOUTS = ("utilisation", *(f"list_usd_per_million_{side}" for side in ("input", "cached", "output")))
IDLE, STALE = 0.25, 16  # past which there is a warning


class Splitter:
    """The legal ways to share `cluster.gpus` between the trainer and whole rollout instances."""

    def __init__(self, scenario: Scenario, rl: Rl) -> None:
        self.scenario, self.rl, self.total = scenario, rl, scenario.cluster.gpus
        served = as_served(scenario, rl)
        self.rollouts, self.turn = serve(served), served.inference
        self.episodes = rl.tasks * rl.rollouts_per_task
        self.steps = ceil_div(self.episodes, scenario.training.global_batch)
        self.jobs = dict(self._trainers())
        self.trainer, self.loop = cache(self._trainer), cache(self._loop)

    def _job(self, gpus: int) -> Job:
        return legal_job(replace(self.scenario, cluster=self.scenario.cluster.model_copy(update={"gpus": gpus})))

    def _trainers(self) -> Iterator[tuple[int, Job]]:
        layout = self.scenario.layout
        for dp in divisors(self.scenario.training.global_batch):
            if (gpus := dp * layout.tp * layout.cp * layout.pp) <= self.total - self.rollouts.gpus:
                with suppress(ScenarioError):
                    yield gpus, self._job(gpus)

    def fleet_gpus(self, trainer_gpus: int) -> int:
        return (self.total - trainer_gpus) // self.rollouts.gpus * self.rollouts.gpus

    def pinned(self) -> int | None:
        """The trainer's GPUs, if the user has fixed the split. Raises where there is no legal split."""
        given, instance = self.rl.rollout_gpus, self.rollouts.gpus
        if not self.jobs:
            self._job(self.total)  # a layout that is illegal on any count says why
            rule = f"leaves no legal trainer beside a rollout instance of {instance} GPUs"
            raise refuse("cluster.gpus", self.total, rule, [self.total + instance])
        if given and self.total - given not in self.jobs:
            rule = f"the rest of the {self.total} GPUs must be a legal trainer, and these at least {instance}"
            raise refuse("rl.rollout_gpus", given, rule, nearest(given, (self.total - gpus for gpus in self.jobs)))
        return self.total - given if given else None

    def _trainer(self, gpus: int) -> tuple[Result, float]:
        return simulate(self.jobs[gpus].scenario), teacher_s(self.jobs[gpus], self.rl)

    def _loop(self, gpus: int) -> Loop:
        rl, served, turn, batch = self.rl, self.rollouts, self.turn, self.scenario.training.global_batch
        result, teaching_s = self.trainer(gpus)
        gpu_s = (turn.input_len + turn.output_len) / served.total_tokens_per_s_per_gpu
        loop = Loop(
            batch=batch,
            environments=rl.environments or batch,
            queue_batches=rl.queue_batches,
            turns=rl.turns,
            slots=self.fleet_gpus(gpus) // served.gpus * max(1, served.batch),
            turn_s=gpu_s / served.gpus * max(1, served.batch),
            wait_median_s=rl.turn_median_s,
            wait_p99_s=rl.turn_median_s * TAIL if rl.turn_p99_s is None else rl.turn_p99_s,
            train_s=result.step.time_s + teaching_s,
            sync_s=rl.delta_share * served.weight_bytes / rl.sync_gb_per_s / 1e9,
            swap_s=rl.swap_s,
        )
        batches = MARGIN * loop.episode_s / (max(loop.trainer_s, loop.rollouts_s) - loop.swap_s)
        enough = math.ceil(batch * min(max(batches, ENVIRONMENTS[0]), ENVIRONMENTS[1]))
        return loop if rl.environments else replace(loop, environments=enough)

    def candidates(self, pinned: int | None) -> list[int]:
        """All the splits if they are few, or else the ends and those around where the two sides balance."""
        counts = sorted(self.jobs)
        if len(counts) <= MOST_SPLITS:
            return counts

        def ahead(gpus: int) -> bool:
            return self.trainer(gpus)[0].fits and self.loop(gpus).trainer_s <= self.loop(gpus).rollouts_s

        at, reach = bisect_left(counts, True, key=ahead), (MOST_SPLITS - 2) // 2
        return sorted({counts[0], counts[-1], *counts[max(0, at - reach) : at + reach + 1], pinned or counts[0]})

    def split(self, gpus: int) -> Split:
        (result, teaching_s), loop = self.trainer(gpus), self.loop(gpus)
        steady = pace(loop, self.rl.seed)
        return Split(
            trainer_gpus=gpus,
            rollout_gpus=self.fleet_gpus(gpus),
            fits=result.fits,
            step_s=steady.step_s,
            episodes_per_hour=3600 * loop.batch / steady.step_s,
            trainer_s=loop.train_s,
            teacher_s=teaching_s,
            sync_s=loop.sync_s,
            rollouts_s=loop.rollouts_s,
            trainer_idle=max(0.0, 1 - loop.train_s / steady.step_s),
            rollouts_idle=max(0.0, 1 - loop.rollouts_s / steady.step_s),
            environments=min(loop.environments, self.episodes),
            episode_s=loop.episode_s,
            staleness_mean=_within(steady.staleness_mean, self.steps),
            staleness_p99=min(steady.staleness_p99, self.steps - 1),
        )

    def interval_s(self, split: Split) -> list[float]:
        """The step with both sides at each end of their 80% intervals."""
        loop, served = self.loop(split.trainer_gpus), self.rollouts
        step, rate = self.trainer(split.trainer_gpus)[0].step, served.total_tokens_per_s_per_gpu

        def slowest_s(time_s: float, other_rate: float) -> float:
            one = replace(loop, train_s=loop.train_s * time_s / step.time_s, turn_s=loop.turn_s * rate / other_rate)
            return max(one.trainer_s, one.rollouts_s, one.environments_s if self.rl.environments else 0)

        low_s = slowest_s(step.time_low_s, served.total_high_tokens_per_s_per_gpu)
        high_s = slowest_s(step.time_high_s, served.total_low_tokens_per_s_per_gpu)
        return [split.step_s * end_s / slowest_s(step.time_s, rate) for end_s in (low_s, high_s)]


def _within(staleness: float, steps: int) -> float:
    """The mean over a phase, whose step i can be at most i steps stale."""
    rising = min(steps, math.floor(staleness) + 1)
    return (rising * (rising - 1) / 2 + (steps - rising) * staleness) / steps


def _check(rl: Rl, batch: int) -> None:
    least, most = (math.ceil(batch * batches) for batches in ENVIRONMENTS)
    if rl.environments and not least <= rl.environments <= most:
        rule = f"must be from 1/{1 / ENVIRONMENTS[0]:g} to {ENVIRONMENTS[1]} times training.global_batch = {batch}"
        raise refuse("rl.environments", rl.environments, rule, [min(max(rl.environments, least), most)])
    if rl.turn_p99_s is not None and not rl.turn_median_s <= rl.turn_p99_s <= 1000 * rl.turn_median_s:
        raise refuse(
            "rl.turn_p99_s", rl.turn_p99_s, f"must be 1 to 1,000 times rl.turn_median_s = {rl.turn_median_s:g}"
        )


def _warnings(splitter: Splitter, chosen: Split, best: Split) -> Iterator[str]:
    scenario, rl, served = splitter.scenario, splitter.rl, splitter.rollouts
    batch = scenario.training.global_batch
    for pool in [pool for pool in (served.decode, served.prefill) if not pool.fits][:1]:
        needs = f"{pool.needed_gib:,.1f} of {pool.capacity_gib:,.1f} GiB a GPU"
        yield f"A rollout instance does not fit: it needs {needs}. Raise inference.gpus, or lower inference.batch."
    if idle_keys := [f"inference.{key}" for key in NOT_FOR_ROLLOUTS if key in scenario.written["inference"]]:
        yield f"{', '.join(idle_keys)}: no effect on rollouts, whose idle time the loop finds."
    if splitter.episodes < 2 * (chosen.environments + rl.queue_batches * batch):
        yield "The phase is too short to reach the steady state that its pace, idle times and staleness are from."
    yield from (f"Rollouts: {warning}" for warning in served.warnings)
    if unused := splitter.total - chosen.trainer_gpus - chosen.rollout_gpus:
        yield f"{unused} GPUs are left over from whole rollout instances. They are paid for, and idle."
    if best.step_s * TIE < chosen.step_s:
        gain = chosen.step_s / best.step_s - 1
        yield f"rl.rollout_gpus = {splitter.total - best.trainer_gpus} would be {gain:.0%} faster."
    if chosen.sync_s >= max(chosen.trainer_s, chosen.rollouts_s):
        yield "Sending the weights takes longer than either side's step, and sets the pace."
    elif min(chosen.trainer_idle, chosen.rollouts_idle) > 0.05:
        more = "rl.environments" if chosen.environments < ENVIRONMENTS[1] * batch else "training.global_batch"
        yield f"Both sides wait for the {chosen.environments:,} episodes in flight. Raise {more}."
    elif (idle := max(chosen.trainer_idle, chosen.rollouts_idle)) > IDLE and not rl.rollout_gpus:
        yield f"The best legal split leaves one side {idle:.0%} idle. Another batch or shard width allows others."
    if chosen.staleness_mean > STALE:
        yield (
            f"Episodes are {chosen.staleness_mean:.0f} steps stale. A larger global_batch, fewer rl.environments, or "
            "a floor in inference.min_tokens_per_s_per_user makes them fresher."
        )
    if scenario.training.tokens:
        yield "training.tokens: no effect in an RL phase, whose length comes from rl.tasks."
    if rl.prompt_tokens and rl.turns == 1:
        yield "rl.prompt_tokens: no effect with one turn, whose prompt is all of the sequence but the answer."


def reinforce(scenario: Scenario, rl: Rl) -> RlPhase:
    """Of splits that are about as fast as each other, the one whose slower side has most in hand is taken."""
    _check(rl, scenario.training.global_batch)
    splitter = Splitter(scenario, rl)
    pinned = splitter.pinned()
    splits = {gpus: splitter.split(gpus) for gpus in splitter.candidates(pinned)}
    fitting = [split for split in splits.values() if split.fits] or [splits[max(splits)]]
    fastest = [split for split in fitting if split.step_s <= TIE * min(split.step_s for split in fitting)]
    best = min(fastest, key=lambda split: sorted((split.trainer_s, split.rollouts_s), reverse=True))
    chosen = splits[pinned] if pinned else best
    low_s, high_s = splitter.interval_s(chosen)
    return RlPhase(
        episodes=splitter.episodes,
        steps=splitter.steps,
        chosen=chosen,
        splits=list(splits.values()),
        trainer=splitter.trainer(chosen.trainer_gpus)[0],
        rollouts=splitter.rollouts,
        step_low_s=low_s,
        step_high_s=high_s,
        warnings=list(_warnings(splitter, chosen, best)),
    )
