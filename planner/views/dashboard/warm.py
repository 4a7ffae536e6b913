"""Imported only by the process that workers are forked from, so that each starts with the catalog read."""

import gc

from planner.views.dashboard import actions, controls  # noqa: F401  # `actions` imports all that a worker needs
from planner.views.dashboard.pages import Pages
from planner.views.dashboard.state import State

Pages({}).html(State(), [], "")
controls.contents(State(), {})
gc.freeze()  # or a worker's garbage collections would scan, and so copy, all the memory that it shares
