"""The kinds of layer, one to a file. `base.py` says what a layer has to state."""

from functools import lru_cache

from planner.spec.model import Model
from planner.workload.layers.base import Layer
from planner.workload.layers.compressed import Compressed, SparseCompressed, WindowOnly
from planner.workload.layers.deltanet import GatedDeltaNet
from planner.workload.layers.gqa import Gqa, WindowedGqa
from planner.workload.layers.kda import Kda
from planner.workload.layers.latent_moe import LatentMoe
from planner.workload.layers.mamba import Mamba2
from planner.workload.layers.mla import Mla, WindowedMla
from planner.workload.layers.mlp import Mlp
from planner.workload.layers.moe import Moe
from planner.workload.layers.sparse import SharedIndexMla, SparseMla, WindowedSharedIndexMla, WindowedSparseMla

LAYER_TYPES: dict[str, type[Layer]] = {
    "gqa": Gqa,
    "windowed gqa": WindowedGqa,
    "mla": Mla,
    "windowed mla": WindowedMla,
    "sparse": SparseMla,
    "windowed sparse": WindowedSparseMla,
    "shared-index sparse": SharedIndexMla,
    "windowed shared-index sparse": WindowedSharedIndexMla,
    "windowed compressed": WindowOnly,
    "compressed": Compressed,
    "sparse compressed": SparseCompressed,
    "deltanet": GatedDeltaNet,
    "kda": Kda,
    "mamba2": Mamba2,
    "mlp": Mlp,
    "moe": Moe,
    "latent moe": LatentMoe,
}
"""The class for each name in `Model.layer_types`."""


@lru_cache(maxsize=256)
def decoder_blocks(model: Model) -> tuple[tuple[Layer, ...], ...]:
    """The layers of each of the model's `layers` decoder blocks, in model order."""
    types = model.layer_types
    made = {names: tuple(_layer(name, model) for name in names) for names in set(types)}
    return tuple(made[names] for names in types)


def mtp_block(model: Model) -> tuple[Layer, ...]:
    """The layers of an MTP block, after its projection."""
    return tuple(_layer(name, model) for name in model.mtp_layer_types)


@lru_cache(maxsize=256)
def distinct_layers(model: Model) -> tuple[Layer, ...]:
    """One of each kind of layer that the decoder blocks have."""
    return tuple(dict.fromkeys(layer for block in decoder_blocks(model) for layer in block))


def _layer(name: str, model: Model) -> Layer:
    if name not in LAYER_TYPES:
        raise LookupError(f"{name!r} is not a kind of layer: LAYER_TYPES has {', '.join(LAYER_TYPES)}")
    return LAYER_TYPES[name](model)
