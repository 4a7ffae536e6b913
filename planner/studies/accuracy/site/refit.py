"""The part of `make refit` that is about sites. It changes no prediction of a shipped profile."""

from collections.abc import Sequence

from planner.files.tree import Tree
from planner.studies.accuracy.scoring import Prediction
from planner.studies.accuracy.site.factors import response
from planner.studies.accuracy.site.posterior import Observation
from planner.studies.accuracy.site.trials import SiteFit, unseen_predictions
from planner.studies.common.workers import parallel_map


def observe(by_source: Sequence[Prediction], by_family: Sequence[Prediction]) -> list[Observation]:
    """Probe each timed run, with constants that have not seen its family."""
    predictions = unseen_predictions(by_source, by_family)
    responses = parallel_map(response, [prediction.run.scenario for prediction in predictions])
    return list(map(Observation, predictions, responses))


def sites_tree(fit: SiteFit, without: dict[str, SiteFit]) -> Tree:
    """The contents of `SITES_FILE`."""
    return _tree(fit) | {"without": {fold: _tree(each) for fold, each in sorted(without.items())}}


def _tree(fit: SiteFit) -> Tree:
    return {"prior": fit.prior._asdict(), "narrowing": fit.narrowing._asdict()}
