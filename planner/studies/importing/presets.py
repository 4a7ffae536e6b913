"""Giving an imported model the name of the shipped one that has its shape."""

from functools import cache

from planner.files.tree import Tree
from planner.spec.loading import catalog
from planner.spec.loading.profiles import load_model
from planner.spec.model import Model
from planner.studies.frameworks.keys import resolved_model
from planner.studies.importing.draft import Draft

_LABELS = ("name", "description", "source", "context_len", "checkpoint_mtp_layers", "left_out")
_PATTERNS = ("dense_layers", "moe_pattern", "window_pattern", "mixer_pattern", "index_pattern", "compress_pattern")


def shape_of(model: Model) -> Tree:
    """The keys that a step depends on, in one spelling."""
    shape = {key: value for key, value in resolved_model(model).items() if key not in _LABELS + _PATTERNS}
    if not model.has_dense_layers:
        shape["ffn"] = 0
        shape["mlp_bias"] = model.mlp_bias and model.shared_ffn > 0
    return shape | {"layer_types": model.layer_types}


@cache
def _presets() -> dict[str, Model]:
    """Of two with one shape, the plain text model comes first."""
    models = {name: load_model(name) for name in catalog.names("model")}
    return dict(sorted(models.items(), key=lambda item: len(item[1].left_out)))


def presets_like(table: Tree) -> dict[str, int]:
    """The vocabulary of each preset that has the table's shape in all else."""
    shape = shape_of(load_model(table | {"vocab": 1}))
    return {name: model.vocab for name, model in _presets().items() if shape_of(model) | {"vocab": 1} == shape}


def state_model(draft: Draft, table: Tree, padded_vocab: int = 0, hint: str = "") -> None:
    """A preset's vocabulary may be the tokenizer's, or padded as far as `padded_vocab`. `hint` breaks a tie."""
    vocab = table["vocab"]
    names = [name for name, size in presets_like(table).items() if vocab <= size <= max(vocab, padded_vocab)]
    if names:
        draft.state("model", hint if hint in names else names[0])
    else:
        draft.state("model", load_model(table).model_dump(mode="json", exclude_defaults=True))
