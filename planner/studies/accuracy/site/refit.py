"""The part of `make refit` that is about sites. It changes no prediction of a shipped profile."""

from collections.abc import Sequence

from planner.files.tree import Tree
from planner.studies.accuracy.data.training_runs import MeasuredRun
from planner.studies.accuracy.site.factors import response
from planner.studies.accuracy.site.posterior import Observation
from planner.studies.accuracy.site.trials import SiteFit, unseen_predictions
from planner.studies.accuracy.validation import cross_validate
from planner.studies.common.workers import parallel_map


def observe(runs: Sequence[MeasuredRun]) -> list[Observation]:
    """Predict the timed runs with constants that have not seen their families, and probe each."""
    timed = [run for run in runs if "time" in run.score and not run.is_workload_run]
    held_out = cross_validate(timed, progress=lambda _: None, splits=["source", "family"]).predictions
    predictions = unseen_predictions(held_out["source"], held_out["family"])
    responses = parallel_map(response, [prediction.run.scenario for prediction in predictions])
    return list(map(Observation, predictions, responses))


def sites_tree(fit: SiteFit, without: dict[str, SiteFit]) -> Tree:
    """The contents of `SITES_FILE`."""
    return _tree(fit) | {"without": {fold: _tree(each) for fold, each in sorted(without.items())}}


def _tree(fit: SiteFit) -> Tree:
    return {"prior": fit.prior._asdict(), "narrowing": fit.narrowing._asdict()}
