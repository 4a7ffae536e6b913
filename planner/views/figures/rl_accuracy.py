"""The panel of `planner validate`'s report that scores RL."""

from planner.studies.accuracy.rl_scoring import RlValidation
from planner.views.figures.panel import DataTable, Panel
from planner.views.terminal.rl_accuracy import RL_HEADERS, rl_error_rows, rl_note


def rl_errors_panel(rl: RlValidation) -> Panel:
    return Panel("rl-errors", "RL steps: error", rl_note(rl), table=DataTable(RL_HEADERS, rl_error_rows(rl)))
