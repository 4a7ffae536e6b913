"""What a served model keeps for a sequence, as a sum over its layers, without quantisation scales or page padding."""

from planner.spec.model import Model
from planner.workload.layers import mtp_block
from planner.workload.serving_builder import CacheDtype
from planner.workload.totals import layer_counts

USUAL_KV_HEADS = 8  # of GQA in Llama 3, Mixtral, GLM-4.5 and gpt-oss


def sequence_bytes(model: Model, tokens: int, dtype: CacheDtype, tp: int = 1) -> int:
    """On each of `tp` ranks. With the default, that is one whole copy."""
    return sum(count * layer.cache_bytes(tokens, dtype, tp) for layer, count in layer_counts(model).items())


def state_bytes(model: Model, dtype: CacheDtype, tp: int = 1) -> int:
    """The part of that which a sequence has whatever its length, such as the states of linear layers."""
    return sequence_bytes(model, 0, dtype, tp)


def drafting_bytes(model: Model, tokens: int, dtype: CacheDtype, tp: int, drafts: int) -> int:
    """What speculative decoding adds: the MTP block's cache, and a linear layer's state after each draft."""
    if not drafts:
        return 0
    states = drafts * state_bytes(model, dtype, tp) if model.linear_heads else 0
    return states + sum(layer.cache_bytes(tokens, dtype, tp) for layer in mtp_block(model))


def bytes_per_token(model: Model, dtype: CacheDtype, context_len: int = 1, tp: int = 1) -> float:
    """The mean over a context of that length, which matters only once it is longer than a window."""
    return sequence_bytes(model, context_len, dtype, tp) / context_len


def with_gqa(model: Model) -> Model:
    """An MLA model as it would be with the usual grouped-query attention, and heads of the same width."""
    no_latents = dict.fromkeys(("kv_rank", "q_rank", "rope_dim", "index_heads", "index_dim", "index_top_k"), 0)
    return model.model_copy(update=no_latents | {"kv_heads": min(USUAL_KV_HEADS, model.heads)})
