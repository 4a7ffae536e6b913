"""The models that torchtitan defines, which it calls flavors."""

from functools import cache, lru_cache
from typing import NamedTuple

from planner.spec.loading.profiles import load_model, shipped_table
from planner.spec.model import Model
from planner.studies.frameworks.keys import resolved_model

FLAVORS_FILE = "scenarios/frameworks/torchtitan-flavors.toml"
KIMI_PACKAGE = "kimi_k2_7"
DEEPSEEK_PACKAGE = "deepseek_v3"
NOT_PART_OF_SHAPE = ("name", "description", "source", "context_len", "checkpoint_mtp_layers", "left_out")

ModelShape = tuple[object, ...]


class Flavor(NamedTuple):
    """A model in `torchtitan.models`, and the shipped config that lends it data, tokenizer and learning rate."""

    package: str
    name: str
    config: str = ""
    """There is none for a model that it cannot build without its vision encoder."""


def known_flavors() -> dict[str, Flavor]:
    """By the name of the planner's own model."""
    return {model: Flavor(**fields) for model, fields in shipped_table(FLAVORS_FILE).items()}


def shipped_flavors() -> dict[str, Flavor]:
    """Those that a recipe can be written for."""
    return {model: flavor for model, flavor in known_flavors().items() if flavor.config}


@lru_cache(maxsize=64)
def flavor_of(model: Model) -> Flavor | None:
    """The flavor that has this model's shape, whatever the model is called."""
    flavor = _flavors_by_shape().get(_shape(model))
    return flavor if flavor and flavor.config else None


def is_only_multimodal(model: Model) -> bool:
    return not flavor_of(model) and _shape(model) in _flavors_by_shape()


def package_of(model: Model) -> str | None:
    """The package of `torchtitan.models` that defines the model, if any does."""
    flavor = flavor_of(model)
    return flavor.package if flavor else None


@cache
def _flavors_by_shape() -> dict[ModelShape, Flavor]:
    return {_shape(load_model(name)): flavor for name, flavor in known_flavors().items()}


def _shape(model: Model) -> ModelShape:
    return tuple(value for key, value in resolved_model(model).items() if key not in NOT_PART_OF_SHAPE)
