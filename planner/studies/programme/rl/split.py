"""The legal splits of an RL phase's GPUs between the trainer and the rollout fleet, and the loop at each."""

import math
from bisect import bisect_left
from contextlib import suppress
from dataclasses import replace
from functools import cache

from planner.files.errors import ScenarioError, nearest, refuse
from planner.mesh.job import Job
from planner.mesh.shards import ceil_div
from planner.spec.programme import Rl
from planner.spec.scenario import Scenario
from planner.spec.values import divisors
from planner.studies.programme.rl.constants import RlConstants, step_error_ratio
from planner.studies.programme.rl.episodes import as_served, draw_episodes, mean_turn, rollout_scenario
from planner.studies.programme.rl.loop import MAX_BATCHES_IN_FLIGHT, MIN_BATCHES_IN_FLIGHT, Loop, Pace
from planner.studies.programme.rl.loop_sim import full_instance_s, steady_pace
from planner.studies.programme.rl.result import Split
from planner.studies.programme.rl.step_costs import step_costs
from planner.studies.programme.rl.sync_sim import synchronous_pace
from planner.studies.programme.rl.trainer import TrainerStep, trainer_step
from planner.studies.programme.rl.weight_sync import weight_sync
from planner.studies.programme.rl.workload import Workload
from planner.studies.serving.inference import serve
from planner.workload.legality import legal_job

IN_FLIGHT_MARGIN = 1.3  # over the fewest episodes in flight that would keep the slower side busy if nothing varied
MAX_SPLITS = 7  # that are simulated at first
SAMPLE_EPISODES = 256
POPULATION_TURNS = 2**18
MAX_ROUNDS = 12  # an episode with more turns takes several of them in each round


class Splitter:
    """The legal ways to share `cluster.gpus` between the trainer and whole rollout instances.

    A split is known by the trainer's GPUs. A method's `rl` may differ from the scenario's in its mode.
    """

    def __init__(self, scenario: Scenario, rl: Rl, constants: RlConstants) -> None:
        self.scenario = scenario
        self.constants = constants
        self.total_gpus = scenario.cluster.gpus
        self.batch = scenario.training.global_batch
        self.episodes = rl.tasks * rl.rollouts_per_task
        self.steps = ceil_div(self.episodes, self.batch)

        seq_len = scenario.training.seq_len
        self.drawn = draw_episodes(rl, seq_len, POPULATION_TURNS // rl.turns)
        request = mean_turn(self.drawn, rl)
        served = rollout_scenario(scenario, request)
        self.rollouts = serve(served)
        sample, population = (
            as_served(episodes, request, served).in_rounds(MAX_ROUNDS)
            for episodes in (draw_episodes(rl, seq_len, SAMPLE_EPISODES), self.drawn)
        )
        costs = step_costs(served, seq_len)
        self.workload = Workload(costs, sample, population, rl.seed)

        self.trainer_jobs = self._legal_trainer_jobs(rl)
        self.trainer_step = cache(lambda gpus: trainer_step(self.trainer_jobs[gpus], rl, self.drawn))
        self._full_instance_s = cache(lambda: full_instance_s(self.workload))

    def legal_trainer_gpus(self, rl: Rl) -> list[int]:
        """In order. A colocated trainer takes all the GPUs that it can."""
        legal = [gpus for gpus in sorted(self.trainer_jobs) if self._instances(rl, gpus) >= 1]
        return legal[-1:] if rl.colocated else legal

    def pinned_trainer_gpus(self, rl: Rl) -> int | None:
        """The trainer's GPUs, if `rl.rollout_gpus` fixes them. Raises if that split is illegal, or if all are."""
        instance_gpus = self.rollouts.gpus
        legal = self.legal_trainer_gpus(rl)
        if not legal:
            if rl.colocated and self.trainer_jobs:
                rule = "is fewer than the GPUs of one rollout instance"
                raise refuse("cluster.gpus", self.total_gpus, rule, [instance_gpus])
            self._trainer_job(self.total_gpus)  # raises the real cause, if the layout is illegal on any count
            rule = f"leaves no legal trainer beside a rollout instance of {instance_gpus} GPUs"
            raise refuse("cluster.gpus", self.total_gpus, rule, [self.total_gpus + instance_gpus])

        if rl.rollout_gpus is None or rl.colocated:
            return None
        trainer_gpus = self.total_gpus - rl.rollout_gpus
        if trainer_gpus not in legal:
            rule = f"the rest of the {self.total_gpus} GPUs must be a legal trainer, and these at least {instance_gpus}"
            suggestions = nearest(rl.rollout_gpus, [self.total_gpus - gpus for gpus in legal])
            raise refuse("rl.rollout_gpus", rl.rollout_gpus, rule, suggestions)
        return trainer_gpus

    def candidates(self, rl: Rl) -> list[int]:
        """The splits to simulate first: all if they are few, or else the two extremes and those around the balance."""
        legal = self.legal_trainer_gpus(rl)
        if len(legal) <= MAX_SPLITS:
            return legal
        balance = bisect_left(legal, True, key=lambda gpus: self._trainer_keeps_up(rl, gpus))
        reach = (MAX_SPLITS - 2) // 2
        return sorted({legal[0], legal[-1], *legal[max(0, balance - reach) : balance + reach + 1]})

    def split(self, rl: Rl, trainer_gpus: int) -> Split:
        """Simulate the loop at one split."""
        trainer = self.trainer_step(trainer_gpus)
        slowdown = self.constants.slowdown(rl)
        fleet_slowdown = self._fleet_slowdown(rl)
        loop = self._loop(rl, trainer_gpus, slowdown, fleet_slowdown)
        pace = self._pace(loop, fleet_slowdown)
        rollouts_s = pace.generation_s + loop.fleet_pause_s
        return Split(
            mode=rl.mode,
            colocated=rl.colocated,
            trainer_gpus=trainer_gpus,
            rollout_gpus=loop.instances * self.rollouts.gpus,
            fits=trainer.result.fits,
            step_s=pace.step_s,
            episodes_per_hour=3600 * loop.batch / pace.step_s,
            trainer_s=loop.train_s,
            teacher_s=slowdown * trainer.teacher_s,
            logprob_s=slowdown * trainer.logprob_s,
            sync_s=loop.sync_s,
            swap_s=loop.swap_s,
            generation_s=pace.generation_s,
            rollouts_s=rollouts_s,
            trainer_idle=max(0.0, 1 - loop.train_s / pace.step_s),
            rollouts_idle=max(0.0, 1 - rollouts_s / pace.step_s),
            environments=min(loop.environments, self.episodes),
            episode_s=pace.episode_s,
            decode_batch=pace.decode_batch,
            staleness_mean=_mean_staleness_over_phase(pace.staleness_mean, self.steps),
            staleness_p99=min(pace.staleness_p99, self.steps - 1),
        )

    def step_interval_s(self, rl: Rl, split: Split) -> tuple[float, float]:
        """The step time with both sides at the fast end of their 80% intervals, and with both at the slow end.

        Unless the rollouts' rates were measured, it is no narrower than our error on published RL steps. All of those
        are on stock software, and slower than a tuned loop, so the slow end is always that of stock software.
        """
        step = self.trainer_step(split.trainer_gpus).result.step
        rollouts = self.rollouts

        def step_s(train_step_s: float, tokens_per_s_per_gpu: float) -> float:
            trainer_slowdown = self.constants.slowdown(rl) * train_step_s / step.time_s
            fleet_slowdown = self._fleet_slowdown(rl) * rollouts.total_tokens_per_s_per_gpu / tokens_per_s_per_gpu
            loop = self._loop(rl, split.trainer_gpus, trainer_slowdown, fleet_slowdown)
            return self._pace(loop, fleet_slowdown).step_s

        low_s = step_s(step.time_low_s, rollouts.total_high_tokens_per_s_per_gpu)
        high_s = step_s(step.time_high_s, rollouts.total_low_tokens_per_s_per_gpu)
        if self._has_measured_rate:
            return min(low_s, split.step_s), max(high_s, split.step_s)
        stock = split
        if rl.software != "stock":
            stock = self.split(rl.model_copy(update={"software": "stock"}), split.trainer_gpus)
        ratio = step_error_ratio()
        return min(low_s, split.step_s / ratio), max(high_s, ratio * max(split.step_s, stock.step_s))

    @property
    def _has_measured_rate(self) -> bool:
        return bool(self.scenario.inference.measured_decode_tokens_per_s_per_gpu)

    def _fleet_slowdown(self, rl: Rl) -> float:
        """A measured rate already has the software's slowdown in it."""
        return 1.0 if self._has_measured_rate else self.constants.slowdown(rl)

    def _trainer_job(self, gpus: int) -> Job:
        cluster = self.scenario.cluster.model_copy(update={"gpus": gpus})
        return legal_job(replace(self.scenario, cluster=cluster))

    def _legal_trainer_jobs(self, rl: Rl) -> dict[int, Job]:
        """Each data-parallel rank needs an episode in each minibatch. Raises if that alone rules out every trainer."""
        layout = self.scenario.layout
        jobs = {}
        for dp in divisors(self.batch):
            gpus = dp * layout.tp * layout.cp * layout.pp
            if gpus <= self.total_gpus:
                with suppress(ScenarioError):
                    jobs[gpus] = self._trainer_job(gpus)
        most_minibatches = {gpus: self.batch // job.mesh.size("dp") for gpus, job in jobs.items()}
        if jobs and rl.minibatches > (most := max(most_minibatches.values())):
            rule = f"the smallest legal trainer has {self.batch // most} data-parallel ranks, and each needs an episode"
            raise refuse("rl.minibatches", rl.minibatches, rule, [most])
        return {gpus: job for gpus, job in jobs.items() if rl.minibatches <= most_minibatches[gpus]}

    def _instances(self, rl: Rl, trainer_gpus: int) -> int:
        rollout_gpus = self.total_gpus if rl.colocated else self.total_gpus - trainer_gpus
        return rollout_gpus // self.rollouts.gpus

    def _trainer_keeps_up(self, rl: Rl, trainer_gpus: int) -> bool:
        trainer = self.trainer_step(trainer_gpus)
        return trainer.result.fits and trainer.total_s <= self._generation_s(self._instances(rl, trainer_gpus))

    def _generation_s(self, instances: int) -> float:
        """The time in which a fleet that is kept full generates a batch."""
        return self.batch * self._full_instance_s() / instances

    def _loop(self, rl: Rl, trainer_gpus: int, trainer_slowdown: float, fleet_slowdown: float) -> Loop:
        trainer: TrainerStep = self.trainer_step(trainer_gpus)
        weights = weight_sync(rl, self.rollouts.weight_bytes, self.constants)
        loop = Loop(
            batch=self.batch,
            instances=self._instances(rl, trainer_gpus),
            environments=rl.environments or self.batch,
            queue_batches=rl.queue_batches,
            max_staleness=0 if rl.mode == "sync" else rl.max_staleness,
            colocated=rl.colocated,
            train_s=trainer_slowdown * trainer.total_s,
            sync_s=weights.send_s,
            sync_blocks=weights.blocks,
            swap_s=weights.swap_s + (trainer.offload_s if rl.colocated else 0.0),
        )
        environments = loop.environments
        if rl.environments is None and loop.max_staleness != 0:
            environments = self._default_environments(loop, fleet_slowdown)
        if loop.max_staleness is not None:
            environments = min(environments, (loop.max_staleness + 1) * self.batch)
        return replace(loop, environments=environments)

    def _pace(self, loop: Loop, slowdown: float) -> Pace:
        workload = self.workload.slowed(slowdown)
        if loop.max_staleness == 0:
            return synchronous_pace(loop, workload)
        return steady_pace(loop, workload, slowdown * self._generation_s(loop.instances))

    def _default_environments(self, loop: Loop, slowdown: float) -> int:
        """Enough episodes in flight to keep the slower side busy, by Little's law and with a margin.

        Under a cap on staleness a whole batch may start at once, so there are at least that many.
        """
        workload = self.workload.slowed(slowdown)
        episodes = loop.batch / loop.instances
        if loop.colocated:  # where each episode in flight is prefilled again after each step, so there is no margin
            decode_batch = workload.batch_when_interrupted(episodes)
            generating_s = episodes * workload.served_s(decode_batch) / decode_batch
        else:
            busy_s = loop.least_step_s(slowdown * self._generation_s(loop.instances)) - loop.fleet_pause_s
            decode_batch = workload.batch_for(episodes / busy_s)
            generating_s = busy_s / IN_FLIGHT_MARGIN
        batches = (workload.served_s(decode_batch) + workload.sample.mean_wait_s) / generating_s
        fewest = MIN_BATCHES_IN_FLIGHT if loop.max_staleness is None else 1
        return math.ceil(loop.batch * min(max(batches, fewest), MAX_BATCHES_IN_FLIGHT))


def _mean_staleness_over_phase(steady_staleness: float, steps: int) -> float:
    """Step i can be at most i steps stale, so staleness ramps up as 0, 1, 2, … until it reaches the steady value."""
    ramp_steps = min(steps, math.floor(steady_staleness) + 1)
    ramp_total = ramp_steps * (ramp_steps - 1) / 2
    steady_total = (steps - ramp_steps) * steady_staleness
    return (ramp_total + steady_total) / steps
