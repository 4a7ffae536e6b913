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
    "vision": "Only the text model is counted, and not its vision encoder.",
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
        "expert_latent",
    ),
    "expert_latent": ("latent_norm",),
    "shared_ffn": ("shared_gate",),
    "kv_rank": ("q_rank", "rope_dim", "index_heads"),
    "window": ("window_kind", "window_pattern"),
    "index_heads": ("index_dim", "index_top_k", "index_pattern"),
    "linear_heads": (
        "linear_kind",
        "linear_key_heads",
        "linear_key_dim",
        "linear_value_dim",
        "linear_conv",
        "linear_gate_rank",
    ),
    "compress_pattern": ("sparse_compression", "heavy_compression", "out_groups", "out_rank"),
}
_KEYS_THAT_COMPRESSION_SHARES_WITH_MLA = ("q_rank", "index_heads")
_KEYS_THAT_COMPRESSION_LACKS = (
    "kv_rank",
    "v_head_dim",
    "window_kind",
    "window_pattern",
    "index_pattern",
    "qk_norm",
    "qkv_bias",
    "out_bias",
    "attention_gate",
)
_COMPRESSED_TYPES = {"W": "windowed compressed", "S": "sparse compressed", "H": "compressed"}


class LayerPattern:
    """The validator of a string that has a letter for each layer, and repeats. The JSON Schema reads its `pattern`."""

    def __init__(self, letters: str, meaning: str, optional: bool = False) -> None:
        self.pattern = f"^[{letters}]{'*' if optional else '+'}$"
        self.meaning = meaning

    def __call__(self, text: str) -> str:
        if not re.fullmatch(self.pattern, text):
            raise ValueError(f"must be a string of {self.meaning}")
        return text


MIXERS = LayerPattern("AL-", "A (attention), L (linear) and - (no mixer)")
INDEXERS = LayerPattern("FS", "F (an indexer of its own) and S (shares an earlier layer's)")
COMPRESSIONS = LayerPattern("WSH", "W (only the window), S (sparse) and H (heavily compressed)", optional=True)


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
    expert_latent: OptionalWidth = Field(
        0, description="The width to which tokens are projected for the routed experts. 0 means no projection."
    )
    latent_norm: Flag = Field(False, description="Whether the latent experts' combined output is normalised.")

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
    index_pattern: Annotated[str, AfterValidator(INDEXERS)] = Field(
        "F", description="A repeating string of `F` (has an indexer) and `S` (shares the picks of the last that had)."
    )

    compress_pattern: Annotated[str, AfterValidator(COMPRESSIONS)] = Field(
        "",
        description="Turns on DeepSeek V4's attention. A repeating string of what a layer reads beside its window: `W` "
        "(nothing), `S` (an indexer's picks of a compressed cache) and `H` (all of a heavily compressed one).",
    )
    sparse_compression: Width = Field(4, description="Tokens for each entry of an `S` layer's cache.")
    heavy_compression: Width = Field(128, description="Tokens for each entry of an `H` layer's cache.")
    out_groups: Width = Field(1, description="Groups of heads in compressed attention's output projection.")
    out_rank: OptionalWidth = Field(0, description="The width to which each of those groups is projected first.")

    mixer_pattern: Annotated[str, AfterValidator(MIXERS)] = Field(
        "A", description="A repeating string of `A` (attention), `L` (linear) and `-` (only an MLP or MoE)."
    )
    mixers_alone: Flag = Field(False, description="Whether a layer that has a mixer has no MLP, as in Nemotron.")
    linear_heads: OptionalWidth = Field(0, description="Value heads of a linear layer.")
    linear_kind: Annotated[Literal["deltanet", "kda", "mamba2"], NAME] = Field(
        "deltanet", description="Whether linear layers are Gated DeltaNet, Kimi Delta Attention or Mamba-2."
    )
    linear_key_heads: OptionalWidth = Field(
        0, description="Their query and key heads, or Mamba's groups. 0 means `linear_heads`."
    )
    linear_key_dim: OptionalWidth = Field(0, description="The width of their key heads, or Mamba's state size.")
    linear_value_dim: OptionalWidth = Field(0, description="The width of their value heads.")
    linear_conv: Annotated[int, whole(1, 256)] = Field(4, description="Tokens that their convolution spans.")
    linear_gate_rank: OptionalWidth = Field(0, description="The rank of KDA's output gate. 0 means full rank.")

    residual_streams: Annotated[int, whole(1, 64)] = Field(
        1, description="Copies of the residual stream, which hyper-connections mix around each mixer and MLP."
    )
    residual_block: Annotated[int, whole(0, MAX_LAYERS)] = Field(
        0, description="Turns on attention residuals: a layer attends to the sums of earlier runs of this many layers."
    )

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
    attention_gate: Flag = Field(False, description="Whether a projection of its input gates attention's output.")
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
    def has_sparse_kernel(self) -> bool:
        """Whether attention is sparse or compressed, and so has a kernel of its own, which runs in BF16."""
        return bool(self.index_heads or self.compress_pattern)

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
    def expert_hidden(self) -> int:
        """The width of the tokens that travel to the routed experts."""
        return self.expert_latent or self.hidden

    @property
    def linear_groups(self) -> int:
        """The query and key heads of a linear layer, with the default filled in."""
        return self.linear_key_heads or self.linear_heads

    @property
    def carried_streams(self) -> float:
        """The tensors, each `hidden` wide, that pass from a layer to the next, in the mean layer.

        With attention residuals they are the embedding, the sum of each finished run of layers, and the sum so far.
        """
        if not self.residual_block:
            return self.residual_streams
        return 2 + sum(layer // self.residual_block for layer in range(self.layers)) / self.layers

    @property
    def layer_types(self) -> list[tuple[str, ...]]:
        """For each decoder block, the kinds of layer in it. `planner.workload.layers` has a class for each name."""
        return [(*self._mixer_types(block), *self._ffn_types(block)) for block in range(self.layers)]

    @property
    def mtp_layer_types(self) -> tuple[str, ...]:
        """An MTP block has the model's last attention, without compression or shared picks, and its last MLP or MoE."""
        blocks = range(self.layers)
        with_attention = [block for block in blocks if self.mixer_letter(block) == "A"]
        with_ffn = [block for block in blocks if self.has_ffn(block)]
        mixer = self._mixer_types(max(with_attention, default=blocks[-1]))
        if self.compress_pattern:
            mixer = (_COMPRESSED_TYPES["W"],)
        return (*(name.replace("shared-index ", "") for name in mixer), *self._ffn_types(with_ffn[-1]))

    @property
    def layer_kinds(self) -> list[str]:
        """The distinct names in `layer_types`, with a windowed layer counted as its plain kind.

        Then come the traits that change a layer of any kind, since a framework or a measurement may lack those too.
        """
        names = [name.removeprefix("windowed ") for block in self.layer_types for name in block]
        traits = {
            "gated attention": self.attention_gate,
            "hyper-connected": self.residual_streams > 1,
            "attention-residual": self.residual_block > 0,
            "mixer-only": self.mixers_alone,
            "mlp-only": "-" in self.mixer_pattern[: self.layers],
        }
        kinds = dict.fromkeys("compressed" if name == "sparse compressed" else name for name in names)
        return [*kinds, *(trait for trait, present in traits.items() if present)]

    def _mixer_types(self, block: int) -> tuple[str, ...]:
        letter = self.mixer_letter(block)
        if letter == "-":
            return ()
        return (self.linear_kind if letter == "L" else self._attention_type(block),)

    def _ffn_types(self, block: int) -> tuple[str, ...]:
        if self.is_moe(block):
            return ("latent moe" if self.expert_latent else "moe",)
        return ("mlp",) if self.has_ffn(block) else ()

    def _attention_type(self, block: int) -> str:
        if self.compress_pattern:
            return _COMPRESSED_TYPES[_letter_at(self.compress_pattern, block)]
        if self.index_heads:
            name = "shared-index sparse" if self.shares_indexer(block) else "sparse"
        elif self.is_mla:
            name = "mla"
        else:
            name = "gqa"
        return f"windowed {name}" if self.is_windowed(block) else name

    @property
    def has_dense_layers(self) -> bool:
        return any(self.has_ffn(layer) and not self.is_moe(layer) for layer in range(self.layers))

    def mixer_letter(self, layer: int) -> str:
        return _letter_at(self.mixer_pattern, layer)

    def has_ffn(self, layer: int) -> bool:
        """Whether a layer has an MLP or an MoE."""
        return not self.mixers_alone or self.mixer_letter(layer) == "-"

    def is_moe(self, layer: int) -> bool:
        has_experts = self.experts > 0 and layer >= self.dense_layers and _letter_at(self.moe_pattern, layer) == "M"
        return has_experts and self.has_ffn(layer)

    def shares_indexer(self, layer: int) -> bool:
        return _letter_at(self.index_pattern, layer) == "S" and self.mixer_letter(layer) == "A"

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

    def encoder_warnings(self) -> list[str]:
        """Those of the above that hold in serving too."""
        return [_LEFT_OUT_WARNINGS[part] for part in self.left_out if part in ("vision", "audio")]

    @model_validator(mode="after")
    def _check_keys_agree(self) -> Self:
        self._check_attention()
        self._check_experts()
        self._check_absent_parts()
        self._check_mixers()
        self._check_compression()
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
                if not (self.compress_pattern and key in _KEYS_THAT_COMPRESSION_SHARES_WITH_MLA):
                    self._forbid(key, f"has no meaning without model.{part}", f"setting model.{part}")

    def _forbid(self, key: str, rule: str, *ways_out: str) -> None:
        """The key must keep its default."""
        value = getattr(self, key)
        default = type(self).model_fields[key].default
        if value != default:
            written = str(default).lower() if isinstance(default, bool) else str(default)
            raise refuse(f"model.{key}", value, rule, [written, *ways_out])

    def _check_mixers(self) -> None:
        if "L" in self.mixer_pattern:
            self._require("linear_heads", "linear_key_dim", "linear_value_dim", because="the model has linear layers")
            if self.linear_heads % self.linear_groups:
                rule = f"must divide model.linear_heads = {self.linear_heads}"
                working = nearest(self.linear_groups, divisors(self.linear_heads))
                raise refuse("model.linear_key_heads", self.linear_key_heads, rule, working)
        else:
            self._forbid("linear_heads", "has no meaning without an L in model.mixer_pattern")
        if self.linear_kind != "kda":
            self._forbid("linear_gate_rank", "has no meaning unless model.linear_kind is kda")
        if not any(map(self.has_ffn, range(self.layers))):
            self._forbid("mixers_alone", "no layer has an MLP or an MoE", "a - in model.mixer_pattern")
        with_attention = [layer for layer in range(self.layers) if self.mixer_letter(layer) == "A"]
        if with_attention and self.shares_indexer(with_attention[0]):
            raise refuse("model.index_pattern", self.index_pattern, "the first attention layer has no picks to share")
        if self.residual_streams > 1:
            self._forbid("residual_block", "attention residuals cannot go with model.residual_streams above 1")

    def _check_compression(self) -> None:
        if not self.compress_pattern:
            return
        self._require("q_rank", "out_rank", "window", because="the model has compressed attention")
        for key in _KEYS_THAT_COMPRESSION_LACKS:
            self._forbid(key, "compressed attention does not have it")
        if self.key_heads != 1:
            raise refuse("model.kv_heads", self.kv_heads, "in compressed attention all heads share one key", [1])
        if self.heads % self.out_groups:
            working = nearest(self.out_groups, divisors(self.heads))
            raise refuse("model.out_groups", self.out_groups, f"must divide model.heads = {self.heads}", working)
        if "S" in self.compress_pattern:
            self._require("index_heads", because="model.compress_pattern has sparse layers")
        else:
            self._forbid("index_heads", "has no meaning without an S in model.compress_pattern")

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
