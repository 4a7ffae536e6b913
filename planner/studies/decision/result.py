"""What `planner.decide` returns. docs/decision.md gives the meaning of each key."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal, get_args

from planner.sim.result import Result
from planner.spec.scenario import FORMAT
from planner.studies.programme.result import Plan
from planner.studies.serving.result import Serving
from planner.studies.step.lead import Lead
from planner.studies.sweeps import headlines
from planner.studies.sweeps.cost_lead import serving_cost_lead

CaveatKind = Literal[
    "illegal",
    "does not fit",
    "never finishes",
    "misses the speed floor",
    "no framework runs it",
    "needs your own code",
    "on a cliff",
    "not proven",
    "unmeasured",
    "thinly measured",
    "settings changed",
    "warning",
]
"""The gravest first."""

GRAVE: tuple[CaveatKind, ...] = get_args(CaveatKind)[: get_args(CaveatKind).index("thinly measured")]
"""Those that stand beside a candidate's figures."""

SERVING = "serving"  # where a caveat holds, if not in a phase
OWN_CODE = "pytorch"
"""The target whose export is a mesh and a training loop, into which the user puts the model and its kernels."""


@dataclass(frozen=True)
class Caveat:
    """`where` names the phases for which it holds, or serving."""

    kind: CaveatKind
    where: tuple[str, ...]
    text: str


@dataclass(frozen=True)
class Layout:
    """What a search found for a phase, with the export target that runs it as it is, if any does.

    `gap` and `proven` are among the layouts that the target runs, and `changes` are the settings that it needed. In
    RL, the `result` is that of a trainer of a first size, and the plan then chooses the size.
    """

    result: Result = field(repr=False)
    target: str | None
    gap: float | None
    proven: bool
    changes: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        return {"target": self.target, "gap": self.gap, "proven": self.proven, "changes": list(self.changes)}


@dataclass(frozen=True)
class Framework:
    """One export target on the phase that it was chosen by: its best step, or why it has none."""

    step_s: float | None
    proven: bool
    why_none: str | None


@dataclass(frozen=True)
class Variation:
    """A candidate's cost of training with one assumption at another value, and the same layouts."""

    key: str
    value: Any
    origin: str
    cost_usd: float
    fits: bool


@dataclass(frozen=True)
class Training:
    """A candidate's programme. `layouts` is by phase, and `frameworks` by export target."""

    plan: Plan
    layouts: dict[str, Layout]
    frameworks: dict[str, Framework]
    variations: list[Variation]

    @property
    def stock_frameworks(self) -> list[str]:
        """The targets that have the model's code, and a layout that fits."""
        return [to for to, one in self.frameworks.items() if to != OWN_CODE and one.step_s is not None]


@dataclass(frozen=True)
class Service:
    """A candidate's cheapest deployment, and by other speed floors the cost of a million tokens, if one is feasible."""

    serving: Serving
    at_floors: dict[float, float | None]

    @property
    def figures(self) -> dict[str, float]:
        return headlines.figures("inference", self.serving.to_dict())

    @property
    def usd_per_million_tokens(self) -> float:
        return self.figures["usd_per_million_tokens"]

    @property
    def list_usd_per_million_tokens(self) -> float | None:
        settings, list_usd = self.serving.settings, self.serving.cost.list_usd_per_request
        return list_usd and headlines.MILLION * list_usd / (settings["input_len"] + settings["output_len"])

    @property
    def obstacle(self) -> str | None:
        return headlines.obstacle("inference", self.serving.to_dict())


@dataclass(frozen=True)
class Candidate:
    """A part is None if it is illegal, and a caveat then says why. `lead` is its cost over the cheapest's."""

    name: str
    training: Training | None
    service: Service | None
    caveats: list[Caveat]
    lead: Lead | None = None
    lead_over_second: Lead | None = None  # for those behind the second

    @property
    def cost_usd(self) -> float | None:
        """Of the whole programme, if it fits and finishes."""
        return self.training.plan.cost_usd if self.training and self.training.plan.fits else None

    @property
    def usd_per_million_tokens(self) -> float | None:
        """Of serving, input and output together, if a deployment fits and keeps to the floor."""
        return self.service.usd_per_million_tokens if self.service and not self.service.obstacle else None

    def has(self, kind: CaveatKind) -> bool:
        return any(caveat.kind == kind for caveat in self.caveats)

    def to_dict(self) -> dict[str, Any]:
        training, service = self.training, self.service
        floors = service.at_floors if service else {}
        return {
            "name": self.name,
            "cost_usd": self.cost_usd,
            "cost_ratio": self.lead.ratio if self.lead else None,
            "cost_ratio_low": self.lead.low if self.lead else None,
            "cost_ratio_high": self.lead.high if self.lead else None,
            "chance_cheaper": self.lead.chance_faster if self.lead else None,
            "usd_per_million_tokens": self.usd_per_million_tokens,
            "caveats": [asdict(caveat) | {"where": list(caveat.where)} for caveat in self.caveats],
            "layouts": {name: layout.to_dict() for name, layout in training.layouts.items()} if training else {},
            "frameworks": {name: asdict(one) for name, one in training.frameworks.items()} if training else {},
            "variations": [asdict(variation) for variation in training.variations] if training else [],
            "at_floors": [{"floor": floor, "usd_per_million_tokens": usd} for floor, usd in floors.items()],
            "plan": training.plan.to_dict() if training else None,
            "serving": service.serving.to_dict() if service else None,
        }


@dataclass(frozen=True)
class TurningPoint:
    """With `key` at `value`, `winner` is the cheapest to train or to serve, as `part` says, if any is feasible.

    `costs_usd` has each candidate's cost then, of the programme or of a million tokens, or None if it is not feasible.
    """

    part: Literal["training", "serving"]
    key: str
    value: Any
    origin: str
    winner: str | None
    reverses: bool
    costs_usd: dict[str, float | None]


@dataclass(frozen=True)
class Payback:
    """A candidate that costs more to train than the cheapest and less to serve, and the tokens that make up for it."""

    name: str
    tokens: float


@dataclass(frozen=True)
class Decision:
    """The `candidates` are in the order of their cost of training, and those that cannot be trained come last."""

    description: str
    candidates: list[Candidate]
    turning_points: list[TurningPoint]
    paybacks: list[Payback]
    prices_usd_per_gpu_hour: tuple[float, float] | None
    """The range of the GPU's price, if all the candidates have one price."""
    assumed: list[str]
    notes: list[str]

    @property
    def trainable(self) -> list[Candidate]:
        return [one for one in self.candidates if one.cost_usd is not None]

    @property
    def cheapest(self) -> Candidate | None:
        return next(iter(self.trainable), None)

    @property
    def within_doubt(self) -> list[Candidate]:
        """Those that are too close to the cheapest to call, or would be in layouts that were not ruled out."""
        return [one for one in self.trainable[1:] if one.lead is None or one.lead.too_close or _within_gap(one)]

    @property
    def close_to_second(self) -> list[Candidate]:
        """Those that the planner cannot tell from the second cheapest."""
        return [one for one in self.trainable if one.lead_over_second and one.lead_over_second.too_close]

    @property
    def cheapest_to_serve(self) -> Candidate | None:
        """Of those that can be trained."""
        served = [one for one in self.trainable if one.usd_per_million_tokens is not None]
        return min(served, key=lambda one: one.usd_per_million_tokens or 0.0, default=None)

    @property
    def close_to_serve(self) -> list[Candidate]:
        """Those that the planner cannot tell from the cheapest to serve, cheapest first."""
        leader = self.cheapest_to_serve
        if not (leader and leader.service):
            return []
        close = []
        for one in self.trainable:
            if one is not leader and one.service and not one.service.obstacle:
                lead = serving_cost_lead(leader.service.serving, one.service.serving)
                if lead is None or lead.too_close:
                    close.append(one)
        return sorted(close, key=lambda one: one.usd_per_million_tokens or 0.0)

    def to_dict(self) -> dict[str, Any]:
        """Plain values, as `planner compare --of decision --json` prints them."""
        return {
            "format": FORMAT,
            "of": "decision",
            "description": self.description,
            "cheapest": self.cheapest.name if self.cheapest else None,
            "within_doubt": [one.name for one in self.within_doubt],
            "close_to_second": [one.name for one in self.close_to_second],
            "cheapest_to_serve": self.cheapest_to_serve.name if self.cheapest_to_serve else None,
            "close_to_serve": [one.name for one in self.close_to_serve],
            "candidates": [candidate.to_dict() for candidate in self.candidates],
            "turning_points": [asdict(point) for point in self.turning_points],
            "paybacks": [asdict(payback) for payback in self.paybacks],
            "prices_usd_per_gpu_hour": list(self.prices_usd_per_gpu_hour or ()) or None,
            "assumed": self.assumed,
            "notes": self.notes,
        }


def _within_gap(candidate: Candidate) -> bool:
    if not (candidate.training and candidate.lead and candidate.cost_usd):
        return False
    layouts, phases = candidate.training.layouts, candidate.training.plan.phases
    could_save_usd = sum((layouts[phase.name].gap or 0.0) * (phase.cost_usd or 0.0) for phase in phases)
    return candidate.lead.low * (1 - could_save_usd / candidate.cost_usd) < 1
