"""The cross-validation folds: three ways to hold runs out, and the constants that were fitted without each group."""

import json
from collections.abc import Callable, Mapping
from typing import Literal

from planner.spec.loading.profiles import shipped_table
from planner.studies.accuracy.data.training_runs import MeasuredRun
from planner.studies.accuracy.fit.parameters import Values, all_free_constants, from_tree

FOLDS_FILE = "scenarios/fitted/folds.toml"

HoldOut = Literal["family", "source", "model"]
# For each split, the name of the fold that holds a run out.
FOLD_OF: dict[HoldOut, Callable[[MeasuredRun], str]] = {
    "family": lambda run: str(run.fold),
    "source": lambda run: run.publisher,
    "model": lambda run: run.model_shape,
}


def shipped_folds(split: HoldOut) -> dict[str, Values]:
    """For each fold of the split, the constants that were fitted without it."""
    tables = shipped_table(FOLDS_FILE)
    names = tables["constants"]
    return {fold: from_tree(dict(zip(names, row, strict=True))) for fold, row in tables[split].items()}


def folds_toml(folds: Mapping[HoldOut, Mapping[str, Values]]) -> str:
    """The contents of the file: the constants' names, and then one line of values for each fold."""
    constants = all_free_constants()
    lines = ["constants = " + json.dumps([constant.name for constant in constants], indent=4)]
    for split, values_by_fold in folds.items():
        lines += ["", f"[{split}]"]
        for fold, values in sorted(values_by_fold.items()):
            lines.append(f"{json.dumps(fold)} = {json.dumps([values[constant] for constant in constants])}")
    return "\n".join(lines) + "\n"
