"""DualPipeV's order of passes, against PyTorch's."""

from types import SimpleNamespace

import pytest
from torch.distributed.pipelining import schedules as torch_schedules

from planner.mesh.schedules import schedule_named


def ours(action):
    passes = {"F": action.forward, "I" if action.split else "B": action.backward, "W": action.weights}
    return [(kind, *one) for kind, one in passes.items() if one]


def theirs(action):
    parts = action.sub_actions or [action]
    return [(part.computation_type.value, part.stage_index, part.microbatch_index) for part in parts]


@pytest.mark.parametrize(("pp", "microbatches"), [(2, 4), (2, 9), (3, 7), (4, 8), (4, 20), (8, 19)])
def test_every_stage_runs_pytorchs_actions_in_pytorchs_order(pp, microbatches):
    sizes = SimpleNamespace(pp_group_size=pp, _n_microbatches=microbatches)
    for stage in range(pp):
        expected = torch_schedules.ScheduleDualPipeV._calculate_single_rank_operations(sizes, stage)
        actions = schedule_named("dualpipe-v", pp, 2).actions(stage, microbatches, paired=True)
        assert [ours(action) for action in actions] == [theirs(action) for action in expected]
