"""Every key is explained where a user can find it: in docs/scenarios.md, or by `planner schema KEY`."""

import json
import re
from pathlib import Path

import pytest

from planner.spec.loading.keys import SECTIONS
from planner.spec.schema import json_schema

PAGE = Path(__file__).parents[1] / "docs" / "scenarios.md"


def described(node):
    """The name and the description of every key at any depth of a schema, but for the limits of a search's axis."""
    if isinstance(node, dict):
        for name, key in node.get("properties", {}).items():
            if name not in ("min", "max"):
                yield name, key["description"]
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from described(child)


@pytest.mark.parametrize("section", SECTIONS)
def test_the_command_explains_every_key_at_any_depth(cli, section):
    status, out, _ = cli("schema", section)
    assert status == 0
    words = " ".join(out.split())
    for name, description in described(json_schema()["definitions"][section]):
        assert f".{name} {description} Values: " in words


@pytest.mark.parametrize("section", SECTIONS)
def test_the_page_has_every_key_of_a_table_itself(section):
    table = re.search(rf"<!-- keys: {section} -->(.*?)<!-- end -->", PAGE.read_text(encoding="utf-8"), re.DOTALL)[1]
    first_cells = "".join(re.findall(r"^\| (.*?) \|", table, re.MULTILINE))
    assert [name for name in SECTIONS[section].model_fields if f"`{name}`" not in first_cells] == []


def test_one_key_has_its_range_and_default(cli):
    lines = [line.strip() for line in cli("schema", "optimizer.ns_steps")[1].splitlines()]
    assert lines == ["optimizer.ns_steps", "Newton-Schulz iterations.", "Values: 1 to 100. Default: `5`."]


def test_any_name_stands_for_an_entry_of_a_dictionary(cli):
    assert cli("schema", "cluster.curves.gemm.bf16.ramp_k")[1].startswith("cluster.curves.gemm.*.ramp_k\n")


@pytest.mark.parametrize(
    ("word", "meant"), [("stack.habbits", "stack.habits"), ("launch_us", "stack.tuning.launch_us")]
)
def test_an_unknown_key_is_refused_with_the_nearest(cli, word, meant):
    status, out, errors = cli("schema", word)
    assert status != 0 and out == "" and f"Did you mean {meant}" in " ".join(errors.split())


def test_without_a_key_the_schema_is_json(cli):
    assert json.loads(cli("schema")[1]) == json_schema()
