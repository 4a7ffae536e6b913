"""The JSON Schema says what the loader does, and the manual says what the schema does."""

from functools import cache
from pathlib import Path

import jsonschema
import pytest

import planner
from planner.files.read import read_table
from planner.files.tree import nested
from planner.spec.loading import catalog
from planner.spec.loading.keys import SECTIONS
from planner.spec.loading.scenario import read_scenario
from planner.spec.schema import json_schema
from planner.views.reference import current_pages


@cache
def validator():
    return jsonschema.Draft7Validator(json_schema())


def test_the_manual_s_tables_are_current():
    for page, text in current_pages(Path(__file__).parents[1] / "docs").items():
        assert page.read_text(encoding="utf-8") == text, "run: python -m planner.views.reference docs"


def test_every_key_is_in_the_schema_with_a_line_about_it():
    def undescribed(node):
        if isinstance(node, dict):
            yield from (name for name, key in node.get("properties", {}).items() if not key["description"])
        for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
            yield from undescribed(child)

    tables = json_schema()["definitions"]
    for section, table in SECTIONS.items():
        assert tables[section]["properties"].keys() >= table.model_fields.keys()
        assert list(undescribed(tables[section])) == []


def test_the_ends_of_a_range_are_the_loader_s():
    for name, key in json_schema()["definitions"]["optimizer"]["properties"].items():
        if "maximum" in (form := key["anyOf"][0]):
            for end, beyond in ((form["minimum"], -1), (form["maximum"], 1)):
                assert getattr(read_scenario("one-node", {f"optimizer.{name}": end}).optimizer, name) == end
                with pytest.raises(planner.ScenarioError):
                    read_scenario("one-node", {f"optimizer.{name}": end + beyond})


def test_all_that_ships_is_valid():
    validator().check_schema(json_schema())
    starter = Path(planner.__file__).parent / "cli" / "starter.toml"
    for path in (*catalog.shipped("scenario").values(), *catalog.shipped_studies().values(), starter):
        validator().validate(read_table(path))
    validator().validate(planner.load("composer-2.5", {"phase": [{"layout": {"cp": 4}}]}).to_dict())


@pytest.mark.parametrize(
    ("key", "good", "bad"),
    [
        ("training.seq_len", ["32k", "256K", "4,096", 8.0], [0, 2.5, True, "1T", "long"]),
        ("training.tokens", ["15.5T", 1e12, "1e12", "auto", None], [-1, "1G"]),
        ("training.precision", ["BF16", "bfloat16", "fp8_block", "AUTO"], ["bf17", 16]),
        ("training.recompute", ["Full", ["core_attn", "moe"], "moe, mlp", []], ["selective", ["full"]]),
        ("training.offload", [["Optimizer"], "optimizer, weights", "none", []], [["grads"], "all", True]),
        ("search.offload", [["optimizer"], "optimizer, weights"], [["grads"]]),
        ("training.lora_targets", [["mlp", "experts"], "attention"], [["router"], 1]),
        ("training.routing", ["balanced", 1.5], [0.5, "even"]),
        ("stack.dispatcher", ["alltoall", "DeepEP"], ["flex"]),
        ("stack.habits.ep_chunks", [2, "auto"], [1]),
        ("cluster.system", ["H100-SXM"], [100]),
        ("cluster.curves.gemm.bf16.efficiency", [0.5], [2]),
        ("model", ["Kimi K2.5", {"base": "qwen3-8b", "num_layers": 2}], [3, {"layer": 2}]),
        ("simulation.slow_gpus", [{"3": 0.8}], [{"a": 0.8}, {"3": 2}]),
        ("search.ep", [8, [4, 8], "4,8", {"max": 8}, "auto"], [[], {"most": 8}, 0]),
        ("search.expert_parallel_degree", [[4, 8]], [True]),
        ("parallelism.fsdp_reshard_after_forward", ["never"], ["sometimes"]),
        ("micro-batch-size", [2], [0]),
        ("phase", [[{"name": "a", "layout": {"ep": "auto"}, "seq_length": "8k"}]], [[], [{"layout": {"epp": 2}}]]),
        ("$schema", ["scenario.schema.json"], []),
        *((key, [], [2]) for key in ("layout.expert_shards", "layuot.ep", "layout.micro_batch_size", "format")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_schema_and_the_loader_agree(key, good, bad):
    for value in good:
        validator().validate(tree := {"extends": "one-node"} | nested(key, value))
        read_scenario(tree)
    for value in bad:
        tree = {"extends": "one-node"} | nested(key, value)
        assert not validator().is_valid(tree)
        with pytest.raises(planner.ScenarioError):
            read_scenario(tree)
