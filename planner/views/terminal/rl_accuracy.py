"""The part of `planner validate`'s screen that scores RL, and the rows and notes that its report shares."""

from collections import Counter

from rich.console import RenderableType

from planner.studies.accuracy.data.rl_runs import STAGES
from planner.studies.accuracy.rl_scoring import RlErrors, RlValidation, errors_by_stage, step_errors_by_publisher
from planner.views.format.text import bold, columns, plural

RL_HEADERS = ("Time of", ">Runs", ">Median error", ">Bias", ">Worst", ">As tuned")


def rl_section(rl: RlValidation) -> list[RenderableType]:
    table = columns(*RL_HEADERS)
    for row in rl_error_rows(rl):
        table.add_row(*row)
    return ["", bold(f"RL: {plural(len(rl.cross_validated), 'published run')}."), "", table, "", rl_note(rl)]


def rl_error_rows(rl: RlValidation) -> list[list[str]]:
    """The cells under `RL_HEADERS`: the whole step, that of each publisher, and then each stage."""

    def row(name: str, errors: RlErrors, tuned: RlErrors) -> list[str]:
        cells = [f"{errors.median:.1%}", f"{errors.bias:+.1%}", f"{errors.worst:.1%}", f"{tuned.median:.1%}"]
        return [name, str(errors.runs), *cells]

    tuned = errors_by_stage(rl.as_tuned) | step_errors_by_publisher(rl.as_tuned)
    rows = [row(STAGES[stage], errors, tuned[stage]) for stage, errors in errors_by_stage(rl.cross_validated).items()]
    publishers = step_errors_by_publisher(rl.cross_validated)
    rows[1:1] = [row(f"  {publisher}", errors, tuned[publisher]) for publisher, errors in publishers.items()]
    return rows


def rl_note(rl: RlValidation) -> str:
    reasons = Counter(each.reason for each in rl.unscored)
    lacking = "; ".join(f"{count} with {reason}" for reason, count in reasons.items())
    return (
        f"Each run is predicted with {rl.constants} constants fitted without its publisher. The bias is the median "
        'signed error, and is positive if we are too slow. As tuned: the median error without rl.software = "stock". '
        f"No step can be predicted for {plural(len(rl.unscored), 'run')}: {lacking}."
    )
