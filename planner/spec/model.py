"""The shape of a decoder-only transformer."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, model_validator

from planner.files.errors import ScenarioError, nearest, refuse
from planner.spec.values import BINARY, NAME, Flag, Table, divisors, whole

Width = Annotated[int, whole(1, 2**24)]
OptionalWidth = Annotated[int, whole(0, 2**24)]

MAX_LAYERS = 2048
LAYERS = whole(1, MAX_LAYERS)
REQUIRED = ("layers", "hidden", "heads", "vocab")


class Letters:
    """The rule for a pattern of layers."""

    def __init__(self, allowed: str, meaning: str) -> None:
        self.pattern, self.meaning = f"^[{allowed}]+$", meaning

    def __call__(self, text: str) -> str:
        if not re.fullmatch(self.pattern, text):
            raise ValueError(f"must be a string of {self.meaning}")
        return text


class Model(Table):
    """A dense or MoE transformer. A width of 0 means that the part is absent."""

    name: str = "custom"
    """The model's name, for the reader."""
    description: str = ""
    """What the model is, for the reader."""
    source: str = ""
    """Where its figures come from."""

    layers: Annotated[int, LAYERS]
    """Transformer layers. Required without a base."""
    hidden: Width
    """The width of the residual stream. Required without a base."""
    heads: Annotated[int, whole(1, 2**16)]
    """Query heads. Required without a base."""
    kv_heads: OptionalWidth = 0
    """Key and value heads. 0 stands for `heads`."""
    head_dim: OptionalWidth = 0
    """The width of a head, less MLA's rotary part. 0 stands for `hidden / heads`."""
    ffn: OptionalWidth = 0
    """The width of a dense layer's MLP."""
    gated: Flag = True
    """Whether an MLP has a gate matrix, as SwiGLU does."""
    vocab: Width
    """Tokens in the vocabulary. Required without a base."""
    tied_embeddings: Flag = False
    """Whether the embedding and the head share their weights."""
    context_len: Annotated[int, whole(0, 2**30, BINARY)] = 0
    """The model's context. A longer `training.seq_len` gets a warning."""

    experts: Annotated[int, whole(0, 2**16)] = 0
    """Routed experts in an MoE layer."""
    top_k: OptionalWidth = 0
    """How many routed experts a token takes."""
    expert_ffn: OptionalWidth = 0
    """The width of a routed expert."""
    shared_ffn: OptionalWidth = 0
    """The width of all shared experts together."""
    dense_layers: OptionalWidth = 0
    """Dense layers at the start."""
    moe_pattern: Annotated[str, AfterValidator(Letters("DM", "D (dense) and M (MoE)"))] = "M"
    """A repeating string of `D` (dense) and `M` (MoE)."""
    expert_groups: Width = 1
    """The groups of group-limited routing."""
    top_groups: Width = 1
    """How many of those groups a token keeps to."""

    q_rank: OptionalWidth = 0
    """The rank of MLA's query latent."""
    kv_rank: OptionalWidth = 0
    """The rank of MLA's key and value latent, which turns MLA on."""
    rope_dim: OptionalWidth = 0
    """The width of the rotary part of an MLA head."""
    v_head_dim: OptionalWidth = 0
    """The width of a value head. 0 stands for `head_dim`."""

    window: Annotated[int, whole(0, 2**30, BINARY)] = 0
    """The size of the attention window."""
    window_kind: Annotated[Literal["sliding", "chunked"], NAME] = "sliding"
    """Whether the window moves with each query, or is a fixed chunk."""
    window_pattern: Annotated[str, AfterValidator(Letters("WF", "W (windowed) and F (full)"))] = "W"
    """A repeating string of `W` (windowed) and `F` (full)."""

    index_heads: OptionalWidth = 0
    """Heads of the indexer of sparse attention."""
    index_dim: OptionalWidth = 0
    """The width of the indexer's heads."""
    index_top_k: OptionalWidth = 0
    """Keys that the indexer picks for a query."""

    qk_norm: Annotated[Literal["none", "head", "layer"], NAME] = "none"
    """Whether queries and keys are normalised: head by head, or over the whole layer."""
    norms_per_layer: Annotated[int, whole(2, 4)] = 2
    """Norms of the residual stream's width in a layer."""
    qkv_bias: Flag = False
    """Whether the query, key and value projections have biases."""
    out_bias: Flag = False
    """Whether attention's output projection has a bias."""
    mlp_bias: Flag = False
    """Whether a dense MLP has biases."""
    expert_bias: Flag = False
    """Whether the routed experts have biases."""
    router_bias: Flag = False
    """Whether the router has a bias."""
    attention_sinks: Flag = False
    """Whether each head has a learned sink."""
    shared_gate: Flag = False
    """Whether a learned scalar gates the shared experts."""

    @property
    def kind(self) -> str:
        return "moe" if self.experts else "dense"

    @property
    def latent(self) -> bool:
        """Whether attention is MLA."""
        return self.kv_rank > 0

    @property
    def key_heads(self) -> int:
        return self.heads if self.latent else self.kv_heads or self.heads

    @property
    def plain_dim(self) -> int:
        """The width of a query or key head, less MLA's rotary part."""
        return self.head_dim or self.hidden // self.heads

    @property
    def qk_dim(self) -> int:
        return self.plain_dim + self.rope_dim

    @property
    def v_dim(self) -> int:
        return self.v_head_dim or self.plain_dim

    @property
    def layer_types(self) -> list[tuple[str, ...]]:
        """For each decoder block, the kinds of layer in it. `planner.workload.layers` has a class for each name."""
        return [(self._mixer_type(block), "moe" if self.is_moe(block) else "mlp") for block in range(self.layers)]

    def _mixer_type(self, block: int) -> str:
        if self.index_heads:
            name = "sparse"
        elif self.latent:
            name = "mla"
        else:
            name = "gqa"
        return f"windowed {name}" if self.is_windowed(block) else name

    @property
    def has_dense_layers(self) -> bool:
        return not all(map(self.is_moe, range(self.layers)))

    def is_moe(self, layer: int) -> bool:
        return self.experts > 0 and layer >= self.dense_layers and _at(self.moe_pattern, layer) == "M"

    def is_windowed(self, layer: int) -> bool:
        return self.window > 0 and _at(self.window_pattern, layer) == "W"

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        self._check_attention()
        self._check_experts()
        self._needs("experts", "top_k", "expert_ffn", "shared_ffn", "dense_layers", "moe_pattern", "expert_groups")
        self._needs("experts", "router_bias", "expert_bias")
        self._needs("shared_ffn", "shared_gate")
        self._needs("kv_rank", "q_rank", "rope_dim", "index_heads")
        self._needs("window", "window_kind", "window_pattern")
        self._needs("index_heads", "index_dim", "index_top_k")
        if not self.ffn and self.has_dense_layers:
            raise ScenarioError("model.ffn is required: the model has dense layers.")
        return self

    def _needs(self, part: str, *keys: str) -> None:
        for key in keys:
            default = type(self).model_fields[key].default
            if not getattr(self, part) and getattr(self, key) != default:
                rule = f"has no meaning without model.{part}"
                raise refuse(f"model.{key}", getattr(self, key), rule, [str(default).lower(), f"setting model.{part}"])

    def _check_attention(self) -> None:
        if not self.head_dim and self.hidden % self.heads:
            rule = f"must divide model.hidden = {self.hidden} unless model.head_dim is given"
            raise refuse("model.heads", self.heads, rule, nearest(self.heads, divisors(self.hidden)))
        if self.key_heads > self.heads:
            raise refuse("model.kv_heads", self.kv_heads, "exceeds model.heads", [self.heads])
        if self.latent and self.kv_heads not in (0, self.heads):
            raise refuse("model.kv_heads", self.kv_heads, "MLA has one key head for each query head", [self.heads])
        if self.latent and self.qk_norm != "none":
            raise refuse("model.qk_norm", self.qk_norm, "MLA normalises its latents, not its heads", ["none"])
        for key in ("index_dim", "index_top_k", "q_rank") if self.index_heads else ():
            if not getattr(self, key):
                raise ScenarioError(f"model.{key} is required: the model has a sparse-attention indexer.")

    def _check_experts(self) -> None:
        for key in ("top_k", "expert_ffn") if self.experts else ():
            if not getattr(self, key):
                raise ScenarioError(f"model.{key} is required: the model has {self.experts} experts.")
        if self.dense_layers > self.layers:
            raise refuse("model.dense_layers", self.dense_layers, "exceeds model.layers", [self.layers])
        if self.experts % self.expert_groups:
            working = nearest(self.expert_groups, divisors(self.experts))
            rule = f"must divide model.experts = {self.experts}"
            raise refuse("model.expert_groups", self.expert_groups, rule, working)
        if self.top_groups > self.expert_groups:
            raise refuse("model.top_groups", self.top_groups, "exceeds model.expert_groups", [self.expert_groups])
        reachable = self.experts * self.top_groups // self.expert_groups
        if self.experts and self.top_k > reachable:
            raise refuse("model.top_k", self.top_k, f"a token can reach only {reachable} experts", [reachable])


def _at(pattern: str, layer: int) -> str:
    return pattern[layer % len(pattern)]
