"""The traits of a job that only a few timed runs have, with the planner's error on those runs."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from planner.sim.diagnostics.evidence import Outline
from planner.sim.result import ThinSupport
from planner.studies.accuracy.scoring import COVERAGE, Prediction, mean_over_families

# A trait's support is thin with no more timed runs than this, or with no more sources than this.
FEW_RUNS = 40
FEW_SOURCES = 2


def thin_support(timed: Iterable[Prediction], outline_by_run_id: Mapping[str, Outline]) -> dict[str, ThinSupport]:
    with_trait: dict[str, list[Prediction]] = defaultdict(list)
    for prediction in timed:
        for trait in set(outline_by_run_id[prediction.run.id].traits):
            with_trait[trait].append(prediction)

    thin = {}
    for trait, predictions in sorted(with_trait.items()):
        sources = len({each.run.publisher for each in predictions})
        if len(predictions) <= FEW_RUNS or sources <= FEW_SOURCES:
            errors_by_family = defaultdict(list)
            for each in predictions:
                errors_by_family[each.run.family].append(abs(each.time_errors[0]))
            error = mean_over_families(errors_by_family).error
            thin[trait] = ThinSupport(trait, len(predictions), sources, round(error, 3), _factor_80(predictions))
    return thin


def _factor_80(predictions: Sequence[Prediction]) -> float:
    """Each family has the same weight, as in the mean error."""
    sizes = Counter(each.run.family for each in predictions)
    ratios = [1 + each.time_errors[0] for each in predictions]
    factors = np.array([max(ratio, 1 / ratio) for ratio in ratios])
    weights = np.array([1 / sizes[each.run.family] for each in predictions])
    order = np.argsort(factors)
    reached = np.cumsum(weights[order]) / len(sizes) >= COVERAGE - 1e-9
    return round(float(factors[order][reached][0]), 3)
