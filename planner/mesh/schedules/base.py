"""What a pipeline schedule has to state, and all that follows from that.

The model is cut into pp·vpp chunks, numbered in model order. A stage is the ranks that hold the same chunks.
A flush is one run of the schedule, from filling the pipeline to draining it. Passes are `paired` when one microbatch's
forward pass runs beside another's backward pass, so that each hides the other's EP traffic.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from planner.spec.cached import cached_property


class Pass(NamedTuple):
    """One microbatch through one chunk."""

    chunk: int
    microbatch: int


class Action(NamedTuple):
    """What a stage does next: one pass, or a forward and a backward pass that overlap.

    A `split` backward pass computes only the input's gradient. A later `weights` action computes the weights'.
    """

    forward: Pass | None = None
    backward: Pass | None = None
    weights: Pass | None = None
    split: bool = False


class Shortfall(NamedTuple):
    """Why a schedule cannot run some number of microbatches, and the nearest number that it can."""

    rule: str
    microbatches: int


@dataclass(frozen=True)
class Schedule(ABC):
    """A schedule states its `name` and its `order`, and overrides whichever defaults do not hold for it."""

    pp: int
    vpp: int

    name: ClassVar[str]
    """Its value of `layout.schedule`."""
    fixed_vpp: ClassVar[int | None] = 1
    """The chunks that each stage has, or None if `layout.vpp` chooses."""
    blocks_on_sends: ClassVar[bool] = False
    """Whether a stage waits for its own sends between passes. Otherwise they go on a side stream."""
    keeps_every_microbatch: ClassVar[bool] = False
    """Whether a stage's activations go on growing with the microbatches, however many there are."""

    # The order of passes, and where they run

    @abstractmethod
    def order(self, stage: int, microbatches: int, paired: bool) -> Iterator[Action]:
        """A stage's actions in one flush. `actions` takes overlapped passes apart where they are not `paired`."""

    def stage_of(self, chunk: int, microbatch: int) -> int:
        """The stage that runs a pass. It may depend on whether the microbatch is odd or even, and on no more."""
        return chunk % self.pp

    def pairs_microbatches(self, stack_overlaps_by_microbatch: bool) -> bool:
        """Whether `stack.ep_overlap` runs a forward pass beside another microbatch's backward pass.

        `stack_overlaps_by_microbatch` says whether that is the stack's own way of hiding EP's traffic.
        """
        return False

    def late_weight_passes(self, stage: int) -> int:
        """The most `weights` actions that a stage runs after its last backward pass. 0 if it splits none."""
        return 0

    def steady_state(self, paired: bool) -> tuple[int, int]:
        """The microbatches that it takes to reach the steady state, and that state's period."""
        return 3 * self.pp, self.pp

    # What is legal, and what is worth searching

    def check_stages(self) -> None:  # noqa: B027  (most schedules have no such rule)
        """Raise a `ScenarioError` if the schedule cannot have this many stages."""

    def shortfall(self, microbatches: int) -> Shortfall | None:
        """Why a flush cannot have this many microbatches, if it cannot."""
        return None

    def frameworks_run(self, microbatches: int) -> bool:
        """Whether real frameworks run this legal number of microbatches. The search offers no other."""
        return True

    def worth_searching(self, user_chose_vpp: bool) -> bool:
        """Whether the search tries it at this pp and vpp. Without a pipeline, 1F1B stands for all schedules."""
        return self.pp > 1 and self.fixed_vpp in (None, self.vpp)

    # Facts that tighten the search's bound on memory. The defaults are always safe.

    def microbatches_to_hold_all_gradients(self) -> float:
        """From this many on, every chunk of a stage has unreduced gradients before any has its last backward pass."""
        return math.inf

    # What follows from the above

    @property
    def chunks(self) -> int:
        return self.pp * self.vpp

    @property
    def splits_backward(self) -> bool:
        return self.late_weight_passes(0) > 0

    @property
    def copies(self) -> int:
        """How many stages hold each chunk's weights. They take equal shares of its microbatches."""
        return len({self.stage_of(0, microbatch) for microbatch in (0, 1)})

    @property
    def ends_share_a_stage(self) -> bool:
        """Whether the stage that runs the head also holds the embedding."""
        return 0 in self.held_chunks(self.stage_of(self.chunks - 1, 0))

    def actions(self, stage: int, microbatches: int, paired: bool) -> Iterator[Action]:
        """A stage's actions in one flush. Unless `paired`, each is a single pass."""
        for action in self.order(stage, microbatches, paired):
            if action.forward and action.backward and not paired:
                yield Action(action.forward)
                yield Action(None, action.backward)
            else:
                yield action

    def owned_chunks(self, stage: int) -> list[int]:
        """The chunks whose optimizer state a stage has. Each chunk has one owner."""
        return self._chunks_by_parity[0][stage]

    def held_chunks(self, stage: int) -> list[int]:
        """The chunks whose weights a stage holds: those that it owns, and then any second copies."""
        even, odd = self._chunks_by_parity
        return even[stage] + [chunk for chunk in odd[stage] if chunk not in even[stage]]

    def distinct_stages(self) -> list[int]:
        """The stages, less those that hold the same chunks as an earlier one and so mirror it."""
        first_to_hold: dict[frozenset[int], int] = {}
        for stage in range(self.pp):
            first_to_hold.setdefault(frozenset(self.held_chunks(stage)), stage)
        return list(first_to_hold.values())

    def receives(self, stage: int) -> float:
        """The activations and gradients that other stages send to a stage, for each microbatch of the step."""
        count = 0
        for parity, chunks_by_stage in enumerate(self._chunks_by_parity):
            for chunk in chunks_by_stage[stage]:
                neighbours = [other for other in (chunk - 1, chunk + 1) if 0 <= other < self.chunks]
                count += sum(self.stage_of(other, parity) != stage for other in neighbours)
        return count / 2

    def in_flight(self, stage: int, microbatches: int, paired: bool) -> list[int]:
        """For each chunk that a stage holds, the forward passes that have run when its first backward pass starts."""
        forwards: Counter[int] = Counter()
        for action in self.actions(stage, microbatches, paired):
            if action.backward:
                break
            if action.forward:
                forwards[action.forward.chunk] += 1
        return [forwards[chunk] for chunk in self.held_chunks(stage)]

    @cached_property
    def _chunks_by_parity(self) -> list[list[list[int]]]:
        """For even and for odd microbatches, the chunks that each stage runs."""
        by_parity: list[list[list[int]]] = [[[] for _ in range(self.pp)] for _ in (0, 1)]
        for parity, chunks_by_stage in enumerate(by_parity):
            for chunk in range(self.chunks):
                chunks_by_stage[self.stage_of(chunk, parity)].append(chunk)
        return by_parity
