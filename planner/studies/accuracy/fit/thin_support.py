"""The traits of a job that only a few timed runs have, with the planner's error on those runs."""

from collections import defaultdict
from collections.abc import Sequence

from planner.files.tree import Tree
from planner.sim.diagnostics.evidence import outline
from planner.studies.accuracy.scoring import Prediction, score
from planner.workload.legality import legal_job

# A trait's support is thin with no more timed runs than this, or with no more sources than this.
FEW_RUNS = 40
FEW_SOURCES = 2


def thin_support(by_family: Sequence[Prediction]) -> Tree:
    """For each such trait, the keys of a `ThinSupport`."""
    with_trait: dict[str, list[Prediction]] = defaultdict(list)
    for prediction in by_family:
        if prediction.time_errors:
            for trait in set(outline(legal_job(prediction.run.scenario)).traits):
                with_trait[trait].append(prediction._replace(leaning=None))

    thin = {}
    for trait, predictions in sorted(with_trait.items()):
        sources = len({each.run.publisher for each in predictions})
        if len(predictions) <= FEW_RUNS or sources <= FEW_SOURCES:
            error = score(predictions).time["overall"].error
            thin[trait] = {"runs": len(predictions), "sources": sources, "error": round(error, 3)}
    return thin
