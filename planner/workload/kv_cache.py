"""The keys and values that a served model keeps: one whole copy, without quantisation scales or page padding."""

from typing import Literal

from planner.mesh.shards import ceil_div
from planner.spec.model import Model

CacheDtype = Literal["bf16", "fp8"]
ELEMENT_BYTES: dict[CacheDtype, int] = {"bf16": 2, "fp8": 1}
USUAL_KV_HEADS = 8  # of GQA in Llama 3, Mixtral, GLM-4.5 and gpt-oss


def layer_elements(model: Model) -> int:
    """What one layer keeps for one token. MLA's latent and a sparse indexer's key each serve every head."""
    if model.latent:
        return model.kv_rank + model.rope_dim + model.index_dim
    return model.key_heads * (model.qk_dim + model.v_dim)


def sequence_bytes(model: Model, tokens: int, dtype: CacheDtype) -> int:
    """A windowed layer keeps only its window. A sparse one keeps everything, since any token may be chosen."""
    kept = sum(min(tokens, model.window) if model.is_windowed(layer) else tokens for layer in range(model.layers))
    return kept * layer_elements(model) * ELEMENT_BYTES[dtype]


def bytes_per_token(model: Model, dtype: CacheDtype, context_len: int = 1) -> float:
    """The mean over a context of that length, which matters only once it is longer than a window."""
    return sequence_bytes(model, context_len, dtype) / context_len


def rank_share(model: Model, tp: int) -> float:
    """What each TP rank keeps of a sequence. MLA's latent is whole on every rank, and a key head is never cut."""
    return 1.0 if model.latent else ceil_div(model.key_heads, tp) / model.key_heads


def with_gqa(model: Model) -> Model:
    """An MLA model as it would be with the usual grouped-query attention, and heads of the same width."""
    unlatent = dict.fromkeys(("kv_rank", "q_rank", "rope_dim", "index_heads", "index_dim", "index_top_k"), 0)
    return model.model_copy(update=unlatent | {"kv_heads": min(USUAL_KV_HEADS, model.heads)})
