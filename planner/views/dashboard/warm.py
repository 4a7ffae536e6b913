"""Imported only by the process that workers are forked from, so that each starts with the catalog read."""

import gc

from planner.views.dashboard import actions, controls
from planner.views.dashboard.state import State

actions.Pages({}).html(State(), [], "")
controls.contents(State(), {})
gc.freeze()  # or a worker's garbage collections would scan, and so copy, all the memory that it shares
