"""An RL phase, at the split of GPUs between the trainer and the rollout fleet that finishes soonest."""

import math
from bisect import bisect_left
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from planner.files.errors import ScenarioError, nearest, refuse
from planner.mesh.job import Job
from planner.mesh.shards import ceil_div
from planner.sim.result import Result
from planner.sim.simulate import simulate
from planner.spec.programme import Rl
from planner.spec.scenario import Scenario
from planner.spec.values import divisors
from planner.studies.programme.rl.episodes import rollout_scenario, teacher_s, wait_p99_s
from planner.studies.programme.rl.loop import MAX_BATCHES_IN_FLIGHT, MIN_BATCHES_IN_FLIGHT, Loop
from planner.studies.programme.rl.loop_sim import steady_pace
from planner.studies.programme.rl.result import RlPhase, Split
from planner.studies.programme.rl.warnings import rl_warnings
from planner.studies.serving.inference import serve
from planner.workload.legality import legal_job

IN_FLIGHT_MARGIN = 1.3  # over the fewest episodes in flight that would keep the slower side busy if nothing varied
MAX_SPLITS = 7  # that are simulated, besides one that the scenario fixes
TIE_RATIO = 1.01  # step times closer than this differ only by the loop's noise


class TrainerStep(NamedTuple):
    """One step of the trainer: the training step itself, and the teacher's forward pass."""

    result: Result
    teacher_s: float


class Splitter:
    """The legal ways to share `cluster.gpus` between the trainer and whole rollout instances.

    A split is known by the trainer's GPUs.
    """

    def __init__(self, scenario: Scenario, rl: Rl) -> None:
        self.scenario = scenario
        self.rl = rl
        self.total_gpus = scenario.cluster.gpus
        self.batch = scenario.training.global_batch
        self.episodes = rl.tasks * rl.rollouts_per_task
        self.steps = ceil_div(self.episodes, self.batch)

        served = rollout_scenario(scenario, rl)
        self.rollouts = serve(served)
        self.turn_tokens = served.inference.input_len + served.inference.output_len
        self.trainer_jobs = self._legal_trainer_jobs()
        self.trainer_step = cache(self._simulate_trainer_step)

    def pinned_trainer_gpus(self) -> int | None:
        """The trainer's GPUs, if `rl.rollout_gpus` fixes them. Raises if that split is illegal, or if all are."""
        instance_gpus = self.rollouts.gpus
        if not self.trainer_jobs:
            self._trainer_job(self.total_gpus)  # raises the real cause, if the layout is illegal on any count
            rule = f"leaves no legal trainer beside a rollout instance of {instance_gpus} GPUs"
            raise refuse("cluster.gpus", self.total_gpus, rule, [self.total_gpus + instance_gpus])

        rollout_gpus = self.rl.rollout_gpus
        if rollout_gpus is None:
            return None
        trainer_gpus = self.total_gpus - rollout_gpus
        if trainer_gpus not in self.trainer_jobs:
            legal = [self.total_gpus - gpus for gpus in self.trainer_jobs]
            rule = f"the rest of the {self.total_gpus} GPUs must be a legal trainer, and these at least {instance_gpus}"
            raise refuse("rl.rollout_gpus", rollout_gpus, rule, nearest(rollout_gpus, legal))
        return trainer_gpus

    def candidates(self, pinned_gpus: int | None) -> list[int]:
        """The splits to simulate: all if they are few, or else the two extremes and those around the balance."""
        legal = sorted(self.trainer_jobs)
        if len(legal) <= MAX_SPLITS:
            return legal
        balance = bisect_left(legal, True, key=self._trainer_keeps_up)
        reach = (MAX_SPLITS - 2) // 2
        around_balance = legal[max(0, balance - reach) : balance + reach + 1]
        candidates = {legal[0], legal[-1], *around_balance}
        if pinned_gpus:
            candidates.add(pinned_gpus)
        return sorted(candidates)

    def split(self, trainer_gpus: int) -> Split:
        """Simulate the loop at one split."""
        trainer = self.trainer_step(trainer_gpus)
        loop = self._loop(trainer_gpus)
        pace = steady_pace(loop, self.rl.seed)
        return Split(
            trainer_gpus=trainer_gpus,
            rollout_gpus=self._rollout_instances(trainer_gpus) * self.rollouts.gpus,
            fits=trainer.result.fits,
            step_s=pace.step_s,
            episodes_per_hour=3600 * loop.batch / pace.step_s,
            trainer_s=loop.train_s,
            teacher_s=trainer.teacher_s,
            sync_s=loop.sync_s,
            rollouts_s=loop.rollouts_s,
            trainer_idle=max(0.0, 1 - loop.train_s / pace.step_s),
            rollouts_idle=max(0.0, 1 - loop.rollouts_s / pace.step_s),
            environments=min(loop.environments, self.episodes),
            episode_s=loop.episode_s,
            staleness_mean=_mean_staleness_over_phase(pace.staleness_mean, self.steps),
            staleness_p99=min(pace.staleness_p99, self.steps - 1),
        )

    def step_interval_s(self, split: Split) -> tuple[float, float]:
        """The step time with both sides at the fast end of their 80% intervals, and with both at the slow end."""
        loop = self._loop(split.trainer_gpus)
        step = self.trainer_step(split.trainer_gpus).result.step
        rollouts = self.rollouts

        def bottleneck_s(train_step_s: float, tokens_per_s_per_gpu: float) -> float:
            scaled = replace(
                loop,
                train_s=loop.train_s * train_step_s / step.time_s,
                turn_s=loop.turn_s * rollouts.total_tokens_per_s_per_gpu / tokens_per_s_per_gpu,
            )
            if self.rl.environments:  # or else their count would follow the two sides' speeds
                return max(scaled.slower_side_s, scaled.environments_s)
            return scaled.slower_side_s

        low_s = bottleneck_s(step.time_low_s, rollouts.total_high_tokens_per_s_per_gpu)
        central_s = bottleneck_s(step.time_s, rollouts.total_tokens_per_s_per_gpu)
        high_s = bottleneck_s(step.time_high_s, rollouts.total_low_tokens_per_s_per_gpu)
        return split.step_s * low_s / central_s, split.step_s * high_s / central_s

    def _trainer_job(self, gpus: int) -> Job:
        cluster = self.scenario.cluster.model_copy(update={"gpus": gpus})
        return legal_job(replace(self.scenario, cluster=cluster))

    def _legal_trainer_jobs(self) -> dict[int, Job]:
        """By their GPUs, the trainers that are legal and leave room for one rollout instance."""
        layout = self.scenario.layout
        jobs = {}
        for dp in divisors(self.batch):
            gpus = dp * layout.tp * layout.cp * layout.pp
            if self._rollout_instances(gpus) >= 1:
                with suppress(ScenarioError):
                    jobs[gpus] = self._trainer_job(gpus)
        return jobs

    def _rollout_instances(self, trainer_gpus: int) -> int:
        return (self.total_gpus - trainer_gpus) // self.rollouts.gpus

    def _simulate_trainer_step(self, trainer_gpus: int) -> TrainerStep:
        job = self.trainer_jobs[trainer_gpus]
        return TrainerStep(simulate(job.scenario), teacher_s(job, self.rl))

    def _trainer_keeps_up(self, trainer_gpus: int) -> bool:
        if not self.trainer_step(trainer_gpus).result.fits:
            return False
        loop = self._loop(trainer_gpus)
        return loop.trainer_s <= loop.rollouts_s

    def _loop(self, trainer_gpus: int) -> Loop:
        rl = self.rl
        rollouts = self.rollouts
        trainer = self.trainer_step(trainer_gpus)
        slots_per_instance = max(1, rollouts.batch)
        turn_gpu_s = self.turn_tokens / rollouts.total_tokens_per_s_per_gpu
        loop = Loop(
            batch=self.batch,
            environments=rl.environments or self.batch,
            queue_batches=rl.queue_batches,
            turns=rl.turns,
            slots=self._rollout_instances(trainer_gpus) * slots_per_instance,
            turn_s=turn_gpu_s / rollouts.gpus * slots_per_instance,
            wait_median_s=rl.turn_median_s,
            wait_p99_s=wait_p99_s(rl),
            train_s=trainer.result.step.time_s + trainer.teacher_s,
            sync_s=rl.delta_share * rollouts.weight_bytes / rl.sync_gb_per_s / 1e9,
            swap_s=rl.swap_s,
        )
        if rl.environments:
            return loop
        return replace(loop, environments=_default_environments(loop))


def plan_rl(scenario: Scenario, rl: Rl) -> RlPhase:
    """The phase at the split that `rl.rollout_gpus` fixes, or else at the best one."""
    _check_environments(rl, scenario.training.global_batch)
    _check_waits(rl)
    splitter = Splitter(scenario, rl)
    pinned_gpus = splitter.pinned_trainer_gpus()
    splits = {gpus: splitter.split(gpus) for gpus in splitter.candidates(pinned_gpus)}

    best = _best_split(list(splits.values()))
    chosen = splits[pinned_gpus] if pinned_gpus else best
    faster = best if best.step_s * TIE_RATIO < chosen.step_s else None
    step_low_s, step_high_s = splitter.step_interval_s(chosen)
    return RlPhase(
        episodes=splitter.episodes,
        steps=splitter.steps,
        chosen=chosen,
        splits=list(splits.values()),
        trainer=splitter.trainer_step(chosen.trainer_gpus).result,
        rollouts=splitter.rollouts,
        step_low_s=step_low_s,
        step_high_s=step_high_s,
        warnings=list(rl_warnings(scenario, rl, splitter.rollouts, splitter.episodes, chosen, faster)),
    )


def _best_split(splits: list[Split]) -> Split:
    """The fastest split whose trainer fits, or the one with the largest trainer if none does.

    Of splits that are about as fast as each other, the one whose slower side has the most headroom is taken.
    """
    fitting = [split for split in splits if split.fits]
    if not fitting:
        return max(splits, key=lambda split: split.trainer_gpus)
    fastest_s = min(split.step_s for split in fitting)
    tied = [split for split in fitting if split.step_s <= TIE_RATIO * fastest_s]
    return min(tied, key=_sides_slower_first_s)


def _sides_slower_first_s(split: Split) -> list[float]:
    return sorted((split.trainer_s, split.rollouts_s), reverse=True)


def _default_environments(loop: Loop) -> int:
    """Enough episodes in flight to keep the slower side busy, by Little's law and with a margin."""
    batches = IN_FLIGHT_MARGIN * loop.episode_s / (loop.slower_side_s - loop.swap_s)
    batches = min(max(batches, MIN_BATCHES_IN_FLIGHT), MAX_BATCHES_IN_FLIGHT)
    return math.ceil(loop.batch * batches)


def _mean_staleness_over_phase(steady_staleness: float, steps: int) -> float:
    """Step i can be at most i steps stale, so staleness ramps up as 0, 1, 2, … until it reaches the steady value."""
    ramp_steps = min(steps, math.floor(steady_staleness) + 1)
    ramp_total = ramp_steps * (ramp_steps - 1) / 2
    steady_total = (steps - ramp_steps) * steady_staleness
    return (ramp_total + steady_total) / steps


def _check_environments(rl: Rl, batch: int) -> None:
    if rl.environments is None:
        return
    fewest = math.ceil(batch * MIN_BATCHES_IN_FLIGHT)
    most = batch * MAX_BATCHES_IN_FLIGHT
    nearest_legal = min(max(rl.environments, fewest), most)
    if rl.environments != nearest_legal:
        limits = f"1/{1 / MIN_BATCHES_IN_FLIGHT:g} to {MAX_BATCHES_IN_FLIGHT}"
        rule = f"must be from {limits} times training.global_batch = {batch}"
        raise refuse("rl.environments", rl.environments, rule, [nearest_legal])


def _check_waits(rl: Rl) -> None:
    if rl.turn_p99_s is None:
        return
    if not rl.turn_median_s <= rl.turn_p99_s <= 1000 * rl.turn_median_s:
        rule = f"must be 1 to 1,000 times rl.turn_median_s = {rl.turn_median_s:g}"
        raise refuse("rl.turn_p99_s", rl.turn_p99_s, rule)
