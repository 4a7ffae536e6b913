"""The answer of `planner inference`. docs/inference.md gives the meaning of each key."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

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
    usd_per_request: float


@dataclass(frozen=True)
class Neighbour:
    """The answer with a small change. `changes` are the overrides that give it."""

    changes: dict[str, float]
    batch: int
    served_tokens_per_s_per_user: float
    usd_per_million_output: float
    usd_per_request: float
    margin: float | None


@dataclass(frozen=True)
class Edge:
    """A cliff: a change in the `cause` that is within the planner's own error changes the cost by 70% or more."""

    cause: Literal["floor", "memory"]
    warning: str
    beside: list[Neighbour]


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
    edge: Edge | None = None

    @property
    def settings(self) -> Tree:
        """The `[inference]` table with its defaults filled in."""
        return dict(self.scenario["inference"])

    def to_dict(self) -> dict[str, Any]:
        """Plain values, as `planner inference --json` prints them."""
        return {"format": FORMAT, **plain(asdict(self))}


@dataclass(frozen=True)
class FrontierPoint:
    """A deployment at one batch, than which none that was drawn is both cheaper and faster. `changes` give it."""

    changes: dict[str, int | str]
    served_tokens_per_s_per_user: float
    usd_per_million_output: float
    usd_per_request: float


@dataclass(frozen=True)
class ServingSearch:
    """What `planner.search_inference` returns.

    `best` are those that fit and keep to the floor, by the cost of a request. If there is none, `closest` is the one
    that is fastest for a user, or else does not fit. `own` is the scenario's own deployment, if it names one.
    """

    best: list[Serving]
    closest: Serving | None
    own: Serving | None
    frontier: list[FrontierPoint]
    deployments: int
    pinned: dict[str, int | str]

    @property
    def featured(self) -> Serving:
        """The one to show in full."""
        return self.closest or self.best[0]

    def to_dict(self) -> dict[str, Any]:
        """Plain values, as `planner inference --search --json` prints them."""
        return {
            "format": FORMAT,
            "best": [serving.to_dict() for serving in self.best],
            "closest": self.closest.to_dict() if self.closest else None,
            "own": self.own.to_dict() if self.own else None,
            "frontier": [asdict(point) for point in self.frontier],
            "deployments": self.deployments,
            "pinned": dict(self.pinned),
        }
