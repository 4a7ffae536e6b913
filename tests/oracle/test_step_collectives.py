"""The calls and bytes of a step's collectives, against those that PyTorch dispatches."""

from collections import Counter

import pytest
from oracle_scenarios import small_scenario
from oracle_step import trace_step

import planner

KINDS = {
    "dense gather": ("dense_shard", "all-gather"),
    "dense reduce-scatter": ("dense_shard", "reduce-scatter"),
    "dense all-reduce": ("dense_replicas", "all-reduce"),
    "expert gather": ("expert_shard", "all-gather"),
    "expert reduce-scatter": ("expert_shard", "reduce-scatter"),
    "expert all-reduce": ("expert_replicas", "all-reduce"),
    "ep dispatch": ("ep", "all-to-all"),
    "ep combine": ("ep", "all-to-all"),
    "cp gather": ("cp", "all-gather"),
    "cp reduce-scatter": ("cp", "reduce-scatter"),
}
EXPERTS = {"cp": 2, "ep": 4, "dense_shard": 8, "expert_shard": 2, "expert_split": "experts"}  # 6 replicas of each
EXPERTS_APART = EXPERTS | {"dense_shard": 16}  # 3 dense replicas and 6 of the experts
ROWS = {"cp": 2, "ep": 4, "dense_shard": 8, "expert_shard": 4, "expert_split": "rows"}  # 6 and 3
KEPT = {"reshard_after_forward": False}
CASES = {
    "gqa, whole experts": ("gqa", 48, EXPERTS_APART),
    "mla, rows": ("mla", 48, ROWS),
    "accumulation": ("mla", 48, EXPERTS_APART, 3),
    "accumulation, no resharding": ("gqa", 48, ROWS | KEPT, 3),
    "equal replicas, no resharding": ("mla", 48, EXPERTS | KEPT),
    "full recompute": ("mla", 48, ROWS, 2, {"training.recompute": "full"}),
    "all-reduce every microbatch": ("gqa", 48, ROWS, 3, {"stack.habits.all_reduces_every_microbatch": True}),
    "bf16 reductions": ("gqa", 48, ROWS, 1, {"stack.grad_dtype": "bf16"}),
    "one replica": ("gqa", 16, {"ep": 2, "expert_split": "experts"}, 2),
    "cp and ep on the same ranks": ("mla", 4, {"cp": 2, "ep": 4, "dense_shard": 2}),
    "no ep": ("gqa", 8, {"dense_shard": 2, "expert_shard": 4}),
}


@pytest.mark.parametrize("case", CASES)
def test_calls_and_bytes(case):
    scenario = small_scenario(*CASES[case])
    communication = planner.simulate(scenario).to_dict()["step"]["communication"]
    del communication["gradient norm"]  # the optimizer's, which the trace does not run
    calls, sent = Counter(), Counter()
    for name, transfers in communication.items():
        calls[KINDS[name]] += transfers["calls"]
        sent[KINDS[name]] += transfers["sent_bytes_per_gpu"]
    trace = trace_step(scenario)
    assert dict(calls) == dict(trace.calls)
    assert dict(sent) == pytest.approx(dict(trace.sent), rel=1e-9)
