"""What every kind of layer has to keep to, and that a new kind reaches every answer with no other change."""

from typing import get_args

import pytest
from hybrids import HYBRIDS, SHARED_INDEX
from jobs import DENSE, MLA, MOE, run, small
from search_trees import random_layouts, shares_of_simulated, solver_for

import planner
from planner.machine.collectives import Placement, link_bytes, timed
from planner.sim.pricing import Costs
from planner.spec.model import Model
from planner.spec.scenario import RECOMPUTE_MODULES
from planner.studies.frameworks.limits import unsupported_parts
from planner.workload.builder import OpBuilder
from planner.workload.layers import LAYER_TYPES, distinct_layers
from planner.workload.layers.base import EvenSplit, Mixer
from planner.workload.legality import legal_job
from planner.workload.ops import Alloc, Collective, FusedAttention, Gemm, MemoryBoundKernel, MemoryTraffic, Op
from planner.workload.params import COLUMN, ROW, linear_params

WINDOWS = {"window": 512, "window_pattern": "WF"}
SPARSE = MLA | {"index_heads": 8, "index_dim": 64, "index_top_k": 512}
EXAMPLES = [MOE | WINDOWS, MLA | WINDOWS, SPARSE | WINDOWS, SHARED_INDEX | WINDOWS, *HYBRIDS.values()]
"""Between them, these models have every kind of layer. Each needs experts, so that EP is legal."""


def example(name):
    """A model that has a kind of layer, and that layer."""
    for model in EXAMPLES:
        for layer in distinct_layers(small(model).model):
            if type(layer) is LAYER_TYPES[name]:
                return model, layer
    pytest.fail(f"add a model with a {name!r} layer to EXAMPLES")


def kernels(layer, scenario):
    ops = layer.ops(OpBuilder(scenario))
    return [instruction for op in ops for instruction in (*op.forward, *op.backward)]


@pytest.mark.parametrize("name", LAYER_TYPES)
def test_a_layers_gemms_do_the_flops_of_its_matrices(name):
    """Every weight that a token uses costs it 6 FLOPs, so `params` and `ops` have to agree."""
    model, layer = example(name)
    scenario = small(model, training__routing="balanced")
    gemm_flops = sum(kernel.flops for kernel in kernels(layer, scenario) if isinstance(kernel, Gemm))
    weights = sum(layer.active_elements(param) for param in layer.params() if param.matrix)
    assert gemm_flops == pytest.approx(6 * weights * scenario.training.seq_len)
    assert layer.flops_per_token(scenario.training) >= 6 * weights


@pytest.mark.parametrize("name", LAYER_TYPES)
@pytest.mark.parametrize("axis", ["cp", "ep", "etp", "pp"])
def test_a_layers_ops_depend_on_the_axes_that_it_declares_and_on_no_others(name, axis):
    model, layer = example(name)
    same_tokens = {"training__micro_batch": 2} if axis == "cp" else {}
    split = small(model, layout={axis: 2}, **same_tokens)
    assert (kernels(layer, split) != kernels(layer, small(model))) == (axis in layer.axes)


@pytest.mark.parametrize("name", LAYER_TYPES)
def test_a_layer_declares_the_modules_that_its_ops_name(name):
    model, layer = example(name)
    named = {module for op in layer.ops(OpBuilder(small(model))) for module in op.modules}
    assert named == set(layer.recompute_modules) <= set(RECOMPUTE_MODULES)


STATE = 96


class Recurrent(Mixer):
    """A made-up mixer: two projections around a scan, whose state each CP rank gathers."""

    axes = ("cp",)
    recompute_modules = ("layernorm",)

    def body_params(self):
        hidden = self.model.hidden
        return linear_params("in", 6 * STATE, hidden, COLUMN) + linear_params("out", hidden, 6 * STATE, ROW)

    def body_ops(self, build):
        hidden, width = self.model.hidden, build.per_rank(6 * STATE)
        size = 2 * build.tokens * width
        scan = (MemoryBoundKernel("scan", 4 * size), Collective("cp state", "all_gather", ("cp",), 4e7))
        return [
            build.linear("in", build.tokens, hidden, width, "column"),
            Op(scan, scan, output_bytes=size, saved_bytes=size),
            build.linear("out", build.tokens, width, hidden, "row", saves_output=False),
        ]

    def cache_bytes(self, tokens, dtype, tp):
        return 4 * 6 // tp * STATE**2

    def even_splits(self):
        return [EvenSplit(("tp", "cp"), 6, "scan heads")]


HYBRID = DENSE | {"name": "hybrid"}


@pytest.fixture
def hybrid(monkeypatch):
    """The model named "hybrid" has that mixer in three blocks of four."""
    usual = Model.layer_types.fget

    def layer_types(model):
        blocks = enumerate(usual(model))
        return [("recurrent", "mlp") if model.name == "hybrid" and index % 4 else types for index, types in blocks]

    monkeypatch.setattr(Model, "layer_types", property(layer_types))
    monkeypatch.setitem(LAYER_TYPES, "recurrent", Recurrent)


def test_a_new_layer_is_counted_simulated_and_checked(hybrid):
    plain, mixed = run(DENSE, layout__cp=2), run(HYBRID, layout__cp=2, optimizer__name="muon")
    attention, recurrent = 2048 * (2 * 2048 + 2 * 1024), 2 * 6 * STATE * 2048
    assert plain.model.total_params - mixed.model.total_params == 6 * (attention - recurrent)
    assert mixed.step.communication["cp state"].calls == 2 * 6 * mixed.mesh.microbatches
    assert (6 * STATE, 2048) in [(shape.rows, shape.columns) for shape in mixed.optimizer.matrices]
    with pytest.raises(planner.ScenarioError, match=r"layout.cp = 2: tp·cp must divide the model's 6 scan heads"):
        small(HYBRID, layout={"tp": 2, "cp": 2})


def test_a_new_layer_is_served_with_its_own_cache(hybrid):
    lengths = {"input_len": 3072, "output_len": 1024, "kv_precision": "fp8"}
    served = planner.inference({"model": HYBRID, "cluster": {"system": "h100"}, "inference": lengths | {"gpus": 4}})
    assert served.kv_cache.bytes_per_token == 2 * 8 * 256 + 6 * 4 * 6 * STATE**2 / 4096
    assert served.to_dict()["scenario"]["inference"]["tp"] == 2  # the most that divides both kinds of head


def test_a_new_layer_is_searched_within_its_rules_and_bounds(hybrid):
    job = {"model": HYBRID, "cluster": {"system": "h100", "gpus": 4}, "training": {"seq_len": 4096, "global_batch": 8}}
    solver = solver_for(job)
    layouts = list(random_layouts(solver, 30))
    assert {(node.family.branch.tp, node.family.shape.cp) for node, _ in layouts} == {(1, 1), (2, 1), (1, 2)}
    assert len(shares_of_simulated(solver, layouts[:15])) == 15


def test_a_new_layer_is_neither_exported_as_another_nor_passed_off_as_measured(hybrid):
    assert "recurrent layers" in run(HYBRID).warnings[-1]
    assert "recurrent layers" in " ".join(planner.inference({"model": HYBRID, "cluster": {"system": "h100"}}).warnings)
    for framework in ("megatron", "torchtitan"):
        assert "model" in [part.key for part in unsupported_parts(legal_job(small(HYBRID)), framework)]


def test_a_collective_on_an_undeclared_axis_and_an_unknown_layer_raise(hybrid, monkeypatch):
    monkeypatch.setattr(Recurrent, "axes", ())
    with pytest.raises(ValueError, match=r"Recurrent.axes lacks \('cp',\), which cp state uses"):
        run(HYBRID)
    monkeypatch.delitem(LAYER_TYPES, "recurrent")
    with pytest.raises(LookupError, match="'recurrent' is not a kind of layer"):
        run(HYBRID | {"layers": 6})


def test_an_unknown_kernel_collective_or_link_raises():
    costs = Costs(legal_job(small(DENSE)))
    for traffic in get_args(MemoryTraffic):
        assert costs.kernel(MemoryBoundKernel("known", 1e6, traffic)).seconds > 0
    with pytest.raises(AttributeError, match="scan_passes"):
        costs.kernel(MemoryBoundKernel("scan", 1e6, "scan"))
    with pytest.raises(TypeError, match="not a kind of kernel"):
        costs.kernel(Alloc(1))
    attention = FusedAttention("attention", 4096, 2048, 128, 128, "bf16")
    costs.stack = costs.stack.model_copy(update={"attention": "flash9"})
    with pytest.raises(KeyError, match="flash9"):
        costs.kernel(attention)
    where = Placement(16, 8, 16)
    with pytest.raises(ValueError, match="'broadcast' is not a kind of collective"):
        link_bytes(costs.fabric, "broadcast", 1e6, where)
    with pytest.raises(LookupError, match="'pcie' is not a kind of link"):
        timed(costs.system.curves, costs.fabric, "all_gather", 1e6, where, {"pcie": 1e-3})
