"""Simulating published RL runs as `planner plan` does, to compare with what was measured."""

from collections.abc import Sequence

from planner.spec.loading.profiles import shipped_table
from planner.spec.programme import Rl
from planner.studies.accuracy.data import rl_runs
from planner.studies.accuracy.data.rl_runs import RlRun
from planner.studies.accuracy.rl_scoring import RlPrediction, RlValidation
from planner.studies.common.workers import parallel_map
from planner.studies.programme.rl.constants import FITTED_FILE, RlConstants
from planner.studies.programme.rl.split import Splitter
from planner.studies.programme.rl.weight_sync import weight_sync
from planner.studies.serving.deployment import Deployment
from planner.studies.serving.pricing import shipped_constants

Trial = tuple[Rl, RlConstants]


def rl_of(run: RlRun) -> Rl:
    assert run.scenario.rl, f"{run.id} has no [rl] table"
    return run.scenario.rl


def served_weight_bytes(run: RlRun) -> float:
    return Deployment(run.scenario, shipped_constants()).decode.server.weight_bytes(whole=True)


def predict_rl(run: RlRun, trials: Sequence[Trial]) -> list[RlPrediction]:
    """The run at its published split, once for each trial: its `[rl]` table with any `software`, and constants."""
    if run.measured.keys() == {"weight_sync_s"}:
        weight_bytes = served_weight_bytes(run)
        syncs = [weight_sync(rl, weight_bytes, constants) for rl, constants in trials]
        return [RlPrediction(run, {"weight_sync_s": sync.send_s + sync.swap_s}) for sync in syncs]

    splitter = Splitter(run.scenario, rl_of(run), trials[0][1])
    trainer_gpus = splitter.pinned_trainer_gpus(rl_of(run)) or run.scenario.cluster.gpus
    predictions = []
    for rl, constants in trials:
        splitter.constants = constants
        split = splitter.split(rl, trainer_gpus)
        seconds = {
            "step_s": split.step_s,
            "generation_s": split.generation_s,
            "logprob_s": split.logprob_s,
            "train_s": split.trainer_s - split.logprob_s,
            "weight_sync_s": split.sync_s,
        }
        predictions.append(RlPrediction(run, {stage: seconds[stage] for stage in run.measured}))
    return predictions


def shipped_rl_folds() -> dict[str, RlConstants]:
    """The cross-validation folds: for each publisher, the constants that were fitted without its runs."""
    return {publisher: RlConstants(**values) for publisher, values in shipped_table(FITTED_FILE)["without"].items()}


def validate_rl() -> RlValidation:
    """Predict each published RL run with the constants that were fitted without its publisher."""
    pairs = list(parallel_map(_held_out, rl_runs.read_rl_runs()))
    return RlValidation(
        cross_validated=[own for own, _ in pairs],
        as_tuned=[tuned for _, tuned in pairs],
        unscored=rl_runs.unscored_rl_runs(),
        constants=len(RlConstants._fields),
    )


def _held_out(run: RlRun) -> list[RlPrediction]:
    rl, constants = rl_of(run), shipped_rl_folds()[run.publisher]
    return predict_rl(run, [(rl, constants), (rl.model_copy(update={"software": "tuned"}), constants)])
