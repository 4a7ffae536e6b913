"""Every description of a layout that a search chose says what is needed to run that layout again."""

import pytest

import planner
from planner.views.format.settings import layout_phrases, layout_text, layout_words

DESCRIPTIONS = {
    "table": lambda result: " ".join(layout_phrases(result)),
    "page": layout_words,
    "sweep": lambda result: layout_text(result.to_dict()),
}


@pytest.fixture(params=DESCRIPTIONS)
def describe(request):
    return lambda overrides: DESCRIPTIONS[request.param](planner.simulate(planner.load("one-node", overrides)))


def test_a_kind_of_cp_is_named_unless_it_is_the_default(describe):
    assert "cp_mode=all-to-all" in describe({"layout.cp_mode": "all-to-all"})
    assert "cp_mode" not in describe({})


def test_a_variant_that_was_searched_is_named(describe):
    assert "reshard_after_forward=true" in describe({"search.reshard_after_forward": [True, False]})


def test_the_offload_is_named_if_it_was_searched(describe):
    assert "offload none" in describe({"search.offload": ["activations"]}).replace("=", " ")
    assert "offload" not in describe({})
