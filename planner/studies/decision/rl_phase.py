"""What the search for an RL phase starts from, and the phase with the layout and the rollouts that were found."""

from planner.files.errors import refuse
from planner.files.tree import Tree, flattened
from planner.sim.result import Result
from planner.spec.loading.scenario import changed
from planner.spec.programme import Rl
from planner.spec.scenario import Scenario
from planner.studies.decision.result import Layout
from planner.studies.frameworks.launchable import targets_that_run
from planner.studies.programme.rl.episodes import draw_episodes, mean_turn, rollout_scenario
from planner.studies.programme.rl.result import RlPhase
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
    """The changes with which the layout's target runs the trainer: none, a slower split, or the searched one."""
    gpus = scenario.cluster.gpus

    def runs_on(trainer_gpus: int) -> bool:
        return layout.target in targets_that_run(legal_job(changed(scenario, {"cluster.gpus": trainer_gpus})))

    if layout.target is None or runs_on(planned.chosen.trainer_gpus):
        return {}
    for split in sorted(planned.splits, key=lambda split: split.step_s):
        if split.fits and runs_on(split.trainer_gpus):
            return {"rl.rollout_gpus": gpus - split.trainer_gpus}
    searched = layout.result.scenario
    widths = {"layout.dense_shard": searched.layout.dense_shard, "layout.expert_shard": searched.layout.expert_shard}
    return {"rl.rollout_gpus": gpus - searched.cluster.gpus} | widths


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
