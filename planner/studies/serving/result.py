"""The answer of `planner inference`. docs/inference.md gives the meaning of each key."""

from dataclasses import asdict, dataclass
from typing import Any

from planner.files.read import plain
from planner.files.tree import Tree
from planner.spec.scenario import FORMAT


@dataclass(frozen=True)
class KvCache:
    """The KV cache of one token: one whole copy, and what one GPU keeps.

    For a model with MLA, the `gqa_` figures are what it would take with grouped-query attention. Others have None.
    """

    bytes_per_token: float
    gqa_bytes_per_token: float | None
    bytes_per_token_per_gpu: float
    gqa_bytes_per_token_per_gpu: float | None
    state_bytes_per_sequence: float = 0  # whatever its length. The figures for a token include its share of this


@dataclass(frozen=True)
class PoolStep:
    """One instance of a pool: its parallel degrees, the memory of its fullest GPU, and its estimated step."""

    gpus: int
    tp: int
    dp: int
    ep: int
    etp: int
    fits: bool
    needed_gib: float
    capacity_gib: float
    memory_gib: dict[str, float]
    step_s: float
    breakdown_s: dict[str, float]
    ep_overlap: bool


@dataclass(frozen=True)
class Cost:
    """The cost of serving and, if the scenario has list prices, the margin as a share of them.

    Input is counted in tokens sent, cache hits included.
    """

    usd_per_gpu_hour: float
    usd_per_million_input: float
    usd_per_million_output: float
    usd_per_request: float
    list_usd_per_million_input: float | None = None
    list_usd_per_million_output: float | None = None
    list_usd_per_request: float | None = None
    margin: float | None = None
    margin_low: float | None = None
    margin_high: float | None = None
    break_even_utilisation: float | None = None


@dataclass(frozen=True)
class BatchPoint:
    """The estimated decode rates and cost at one batch size."""

    batch: int
    decode_tokens_per_s_per_gpu: float
    tokens_per_s_per_user: float
    served_tokens_per_s_per_user: float
    usd_per_million_output: float


@dataclass(frozen=True)
class Serving:
    """What `planner.inference` returns. A deployment that does not fit still has every figure."""

    scenario: Tree
    model: str
    fits: bool
    gpus: int
    batch: int
    largest_batch: int
    prefill_tokens_per_s_per_gpu: float
    decode_tokens_per_s_per_gpu: float
    tokens_per_s_per_user: float
    served_tokens_per_s_per_user: float
    total_tokens_per_s_per_gpu: float
    total_low_tokens_per_s_per_gpu: float
    total_high_tokens_per_s_per_gpu: float
    prefill_share: float
    first_token_s: float
    weight_bytes: float
    kv_cache: KvCache
    prefill: PoolStep
    decode: PoolStep
    cost: Cost
    curve: list[BatchPoint]
    measured: list[str]
    assumed: list[str]
    warnings: list[str]
    accuracy: str

    @property
    def settings(self) -> Tree:
        """The `[inference]` table with its defaults filled in."""
        return dict(self.scenario["inference"])

    def to_dict(self) -> dict[str, Any]:
        """Plain values, as `planner inference --json` prints them."""
        return {"format": FORMAT, **plain(asdict(self))}
