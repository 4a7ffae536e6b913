"""The shape of a decoder-only transformer."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from planner.files.errors import ScenarioError, nearest, refuse
from planner.spec.values import BINARY, NAME, Flag, Table, divisors, whole

Width = Annotated[int, whole(1, 2**24)]
OptionalWidth = Annotated[int, whole(0, 2**24)]

MAX_LAYERS = 2048
LAYERS = whole(1, MAX_LAYERS)
REQUIRED = ("layers", "hidden", "heads", "vocab")

LeftOut = Literal["vision", "audio", "softcap", "dropout", "quantization"]
_LEFT_OUT_WARNINGS: dict[LeftOut, str] = {
    "vision": "The model has a vision encoder, which is not counted: only the text model is.",
    "audio": "The model has an audio encoder, which is not counted: only the text model is.",
    "softcap": "The model soft-caps its logits, which is not costed, and which some fused kernels cannot do.",
    "dropout": "The model has dropout, whose time and masks are not counted.",
    "quantization": "The checkpoint is quantised, which is ignored: training.precision sets the precision of training.",
}

# For the key that turns an optional part on, the keys that have no meaning without that part.
_KEYS_OF_PART = {
    "experts": (
        "top_k",
        "expert_ffn",
        "shared_ffn",
        "dense_layers",
        "moe_pattern",
        "expert_groups",
        "router_bias",
        "expert_bias",
    ),
    "shared_ffn": ("shared_gate",),
    "kv_rank": ("q_rank", "rope_dim", "index_heads"),
    "window": ("window_kind", "window_pattern"),
    "index_heads": ("index_dim", "index_top_k"),
}


class LayerPattern:
    """The validator of a string that has a letter for each layer, and repeats. The JSON Schema reads its `pattern`."""

    def __init__(self, letters: str, meaning: str) -> None:
        self.pattern = f"^[{letters}]+$"
        self.meaning = meaning

    def __call__(self, text: str) -> str:
        if not re.fullmatch(self.pattern, text):
            raise ValueError(f"must be a string of {self.meaning}")
        return text


class Model(Table):
    """A dense or MoE transformer. A width of 0 means that the part is absent."""

    name: str = Field("custom", description="The model's name, for the reader.")
    description: str = Field("", description="What the model is, for the reader.")
    source: str = Field("", description="Where its figures come from.")

    layers: Annotated[int, LAYERS] = Field(description="Transformer layers. Required without a base.")
    hidden: Width = Field(description="The width of the residual stream. Required without a base.")
    heads: Annotated[int, whole(1, 2**16)] = Field(description="Query heads. Required without a base.")
    kv_heads: OptionalWidth = Field(0, description="Key and value heads (GQA groups). 0 means `heads`.")
    head_dim: OptionalWidth = Field(
        0, description="The width of a head, without MLA's rotary part. 0 means `hidden / heads`."
    )
    ffn: OptionalWidth = Field(0, description="The width of a dense layer's MLP.")
    gated: Flag = Field(True, description="Whether an MLP has a gate matrix, as SwiGLU does.")
    vocab: Width = Field(description="Tokens in the vocabulary. Required without a base.")
    tied_embeddings: Flag = Field(False, description="Whether the embedding and the output head share their weights.")
    context_len: Annotated[int, whole(0, 2**30, BINARY)] = Field(
        0, description="The model's context length. A longer `training.seq_len` gets a warning."
    )

    experts: Annotated[int, whole(0, 2**16)] = Field(0, description="Routed experts in an MoE layer.")
    top_k: OptionalWidth = Field(0, description="How many routed experts each token is sent to.")
    expert_ffn: OptionalWidth = Field(0, description="The width of a routed expert.")
    shared_ffn: OptionalWidth = Field(0, description="The width of all shared experts together.")
    dense_layers: OptionalWidth = Field(0, description="How many layers at the start are dense.")
    moe_pattern: Annotated[str, AfterValidator(LayerPattern("DM", "D (dense) and M (MoE)"))] = Field(
        "M", description="A repeating string of `D` (dense) and `M` (MoE)."
    )
    expert_groups: Width = Field(1, description="Expert groups, for group-limited routing.")
    top_groups: Width = Field(1, description="How many of those groups a token may be sent to.")

    q_rank: OptionalWidth = Field(0, description="The rank of MLA's query latent.")
    kv_rank: OptionalWidth = Field(0, description="The rank of MLA's key and value latent, which turns MLA on.")
    rope_dim: OptionalWidth = Field(0, description="The width of the rotary part of an MLA head.")
    v_head_dim: OptionalWidth = Field(0, description="The width of a value head. 0 means `head_dim`.")

    window: Annotated[int, whole(0, 2**30, BINARY)] = Field(0, description="The size of the attention window.")
    window_kind: Annotated[Literal["sliding", "chunked"], NAME] = Field(
        "sliding", description="Whether the window slides with each query, or is a fixed chunk."
    )
    window_pattern: Annotated[str, AfterValidator(LayerPattern("WF", "W (windowed) and F (full)"))] = Field(
        "W", description="A repeating string of `W` (windowed) and `F` (full)."
    )

    index_heads: OptionalWidth = Field(0, description="Heads of the indexer of sparse attention.")
    index_dim: OptionalWidth = Field(0, description="The width of the indexer's heads.")
    index_top_k: OptionalWidth = Field(0, description="Keys that the indexer picks for a query.")

    qk_norm: Annotated[Literal["none", "head", "layer"], NAME] = Field(
        "none", description="Whether queries and keys are normalised: head by head, or over the whole layer."
    )
    norms_per_layer: Annotated[int, whole(2, 4)] = Field(
        2, description="Norms of the residual stream's width in a layer."
    )
    qkv_bias: Flag = Field(False, description="Whether the query, key and value projections have biases.")
    out_bias: Flag = Field(False, description="Whether attention's output projection has a bias.")
    mlp_bias: Flag = Field(False, description="Whether a dense MLP has biases.")
    expert_bias: Flag = Field(False, description="Whether the routed experts have biases.")
    router_bias: Flag = Field(False, description="Whether the router has a bias.")
    attention_sinks: Flag = Field(False, description="Whether each head has a learned attention sink.")
    shared_gate: Flag = Field(False, description="Whether a learned scalar gates the shared experts.")

    checkpoint_mtp_layers: Annotated[int, whole(0, MAX_LAYERS)] = Field(
        0, description="MTP layers in the checkpoint. Only `training.mtp_layers` counts them, and a warning says so."
    )
    left_out: tuple[Annotated[LeftOut, NAME], ...] = Field(
        (), description="What the checkpoint has that is not costed. Each gets a warning."
    )

    @property
    def kind(self) -> str:
        """Either "moe" or "dense"."""
        return "moe" if self.experts else "dense"

    @property
    def is_mla(self) -> bool:
        """Whether attention is MLA."""
        return self.kv_rank > 0

    @property
    def key_heads(self) -> int:
        """Key and value heads, with the default filled in. MLA has one for each query head."""
        if self.is_mla:
            return self.heads
        return self.kv_heads or self.heads

    @property
    def nope_dim(self) -> int:
        """The width of a query or key head, without MLA's rotary part."""
        return self.head_dim or self.hidden // self.heads

    @property
    def qk_dim(self) -> int:
        """The whole width of a query or key head."""
        return self.nope_dim + self.rope_dim

    @property
    def v_dim(self) -> int:
        """The width of a value head, with the default filled in."""
        return self.v_head_dim or self.nope_dim

    @property
    def layer_types(self) -> list[tuple[str, ...]]:
        """For each decoder block, the kinds of layer in it. `planner.workload.layers` has a class for each name."""
        return [(self._mixer_type(block), "moe" if self.is_moe(block) else "mlp") for block in range(self.layers)]

    @property
    def layer_kinds(self) -> list[str]:
        """The distinct names in `layer_types`, with a windowed layer counted as its plain kind."""
        names = (name.removeprefix("windowed ") for block in self.layer_types for name in block)
        return list(dict.fromkeys(names))

    def _mixer_type(self, block: int) -> str:
        if self.index_heads:
            name = "sparse"
        elif self.is_mla:
            name = "mla"
        else:
            name = "gqa"
        return f"windowed {name}" if self.is_windowed(block) else name

    @property
    def has_dense_layers(self) -> bool:
        return not all(map(self.is_moe, range(self.layers)))

    def is_moe(self, layer: int) -> bool:
        return self.experts > 0 and layer >= self.dense_layers and _letter_at(self.moe_pattern, layer) == "M"

    def is_windowed(self, layer: int) -> bool:
        return self.window > 0 and _letter_at(self.window_pattern, layer) == "W"

    def left_out_warnings(self, trained_mtp_layers: int) -> Iterator[str]:
        """What the checkpoint has that a training step with this many MTP layers does not count."""
        if self.checkpoint_mtp_layers and not trained_mtp_layers:
            yield (
                "The model has multi-token prediction (MTP) layers, which are counted only with "
                f"training.mtp_layers = {self.checkpoint_mtp_layers}."
            )
        for part in self.left_out:
            yield _LEFT_OUT_WARNINGS[part]

    @model_validator(mode="after")
    def _check_keys_agree(self) -> Self:
        self._check_attention()
        self._check_experts()
        self._check_absent_parts()
        if not self.ffn and self.has_dense_layers:
            raise ScenarioError("model.ffn is required: the model has dense layers.")
        return self

    def _require(self, *keys: str, because: str) -> None:
        for key in keys:
            if not getattr(self, key):
                raise ScenarioError(f"model.{key} is required: {because}.")

    def _check_absent_parts(self) -> None:
        """The keys of a part that the model does not have must keep their defaults."""
        for part, keys in _KEYS_OF_PART.items():
            if getattr(self, part):
                continue
            for key in keys:
                value = getattr(self, key)
                default = type(self).model_fields[key].default
                if value != default:
                    working = [str(default).lower(), f"setting model.{part}"]
                    raise refuse(f"model.{key}", value, f"has no meaning without model.{part}", working)

    def _check_attention(self) -> None:
        if not self.head_dim and self.hidden % self.heads:
            rule = f"must divide model.hidden = {self.hidden} unless model.head_dim is given"
            raise refuse("model.heads", self.heads, rule, nearest(self.heads, divisors(self.hidden)))
        if self.key_heads > self.heads:
            raise refuse("model.kv_heads", self.kv_heads, "exceeds model.heads", [self.heads])
        if self.is_mla and self.kv_heads not in (0, self.heads):
            raise refuse("model.kv_heads", self.kv_heads, "MLA has one key head for each query head", [self.heads])
        if self.is_mla and self.qk_norm != "none":
            raise refuse("model.qk_norm", self.qk_norm, "MLA normalises its latents, not its heads", ["none"])
        if self.index_heads:
            self._require("index_dim", "index_top_k", "q_rank", because="the model has a sparse-attention indexer")

    def _check_experts(self) -> None:
        if self.experts:
            self._require("top_k", "expert_ffn", because=f"the model has {self.experts} experts")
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


def _letter_at(pattern: str, layer: int) -> str:
    return pattern[layer % len(pattern)]
