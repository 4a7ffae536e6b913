"""What the search for an RL phase starts from, and the phase with the layout and the rollouts that were found."""

import math

from planner.files.errors import ScenarioError, refuse
from planner.files.tree import Tree, flattened
from planner.mesh.job import Job
from planner.sim.result import Result
from planner.sim.simulate import simulate
from planner.spec.loading.scenario import changed
from planner.spec.programme import Rl
from planner.spec.scenario import Scenario
from planner.studies.decision.result import Layout
from planner.studies.frameworks.launchable import targets_that_run
from planner.studies.programme.rl.episodes import draw_episodes, mean_turn, rollout_scenario
from planner.studies.programme.rl.result import RlPhase, Split
from planner.studies.serving.search import search_scenario
from planner.workload.legality import legal_job

SAMPLE_EPISODES = 256
ROLLOUT_CHOICES = 3  # of the cheapest instances, in case the first is too large for the cluster
MOST_REPLICAS_TO_WIDEN = 2


def first_trainer(scenario: Scenario, rl: Rl) -> Scenario:
    """The trainer that the layout is searched for: on half of the GPUs, unless the scenario fixes its share."""
    gpus = scenario.cluster.gpus
    if rl.colocated:
        return scenario
    trainer_gpus = gpus - (rl.rollout_gpus or (gpus + 1) // 2)
    if trainer_gpus < 1:
        raise refuse("cluster.gpus", gpus, "leaves no GPU for the trainer beside the rollouts")
    return changed(scenario, {"cluster.gpus": trainer_gpus})


def with_found(scenario: Scenario, rl: Rl, trainer: Result) -> Scenario:
    """On all the GPUs again, with the trainer's layout and the cheapest rollout instance."""
    changes: Tree = {"cluster.gpus": scenario.cluster.gpus} | _rollout_instance(scenario, rl)
    if not (rl.colocated or rl.rollout_gpus):
        changes |= _widths_that_follow_the_gpus(trainer)
    return changed(trainer.scenario, changes)


def launchable_split(scenario: Scenario, planned: RlPhase, layout: Layout) -> Tree:
    """The changes with which the layout's target runs the trainer: none, narrower shards, or a slower split.

    If it runs none of the splits, the trainer is the one that was searched for.
    """
    gpus, searched = scenario.cluster.gpus, layout.result.scenario

    def trainer_on(trainer_gpus: int) -> Job:
        return legal_job(changed(scenario, {"cluster.gpus": trainer_gpus}))

    if layout.target is None or layout.target in targets_that_run(trainer_on(planned.chosen.trainer_gpus)):
        return {}
    best_s, best = math.inf, {"rl.rollout_gpus": gpus - searched.cluster.gpus} | _widths(searched)
    for split in sorted(planned.splits, key=lambda split: split.step_s):
        if not split.fits or split.step_s >= best_s:
            continue
        trainer, pinned = trainer_on(split.trainer_gpus), {"rl.rollout_gpus": gpus - split.trainer_gpus}
        if layout.target in targets_that_run(trainer):
            return pinned
        widths = {key: math.gcd(width, _widths(searched)[key]) for key, width in _widths(trainer.scenario).items()}
        if (step_s := _step_with(widths, trainer, split, layout.target)) < best_s:
            best_s, best = step_s, pinned | widths
    return best


def _widths(scenario: Scenario) -> Tree:
    return {"layout.dense_shard": scenario.layout.dense_shard, "layout.expert_shard": scenario.layout.expert_shard}


def _step_with(widths: Tree, trainer: Job, split: Split, target: str) -> float:
    """About the split's step with other shard widths, or infinity if it then does not run on the target or fit."""
    try:
        narrower = changed(trainer.scenario, widths)
        if target not in targets_that_run(legal_job(narrower)) or not (result := simulate(narrower)).fits:
            return math.inf
    except ScenarioError:
        return math.inf
    return max(split.step_s, split.trainer_s * result.step.time_s / simulate(trainer.scenario).step.time_s)


def _widths_that_follow_the_gpus(trainer: Result) -> Tree:
    """A shard group that spans half of the trainer or more would allow the plan few other sizes of it."""
    replicas = {"layout.dense_shard": trainer.mesh.dense_replicas, "layout.expert_shard": trainer.mesh.expert_replicas}
    if trainer.scenario.layout.mesh == "shared" and min(replicas.values()) <= MOST_REPLICAS_TO_WIDEN:
        return dict.fromkeys(replicas, "auto")
    return {key: "auto" for key, count in replicas.items() if count <= MOST_REPLICAS_TO_WIDEN}


def _rollout_instance(scenario: Scenario, rl: Rl) -> Tree:
    """For the mean turn of an episode. What the phase's `[inference]` gives is held, and so are its pools."""
    episodes = draw_episodes(rl, scenario.training.seq_len, SAMPLE_EPISODES)
    served = rollout_scenario(scenario, mean_turn(episodes, rl))
    held = [*flattened(scenario.written["inference"], "inference."), "inference.pools"]
    found = search_scenario(served, held, ROLLOUT_CHOICES)
    room = scenario.cluster.gpus if rl.colocated else rl.rollout_gpus or scenario.cluster.gpus // 2
    for one in found.best or [found.featured]:
        if one.gpus <= room:
            return {f"inference.{key}": one.settings[key] for key in ("gpus", "tp", "ep")}
    return {}
