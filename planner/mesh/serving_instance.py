"""The GPUs of one serving instance, seen twice: gpus = tp · dp for attention, and etp · ep for routed experts."""

from dataclasses import dataclass

from planner.mesh.shards import ceil_div
from planner.spec.model import Model
from planner.spec.scenario import Layout


@dataclass(frozen=True)
class Instance:
    gpus: int
    tp: int
    ep: int
    etp: int

    @property
    def dp(self) -> int:
        """Attention groups, each with its own sequences and its own copy of the non-expert weights."""
        return self.gpus // self.tp

    @property
    def layout(self) -> Layout:
        return Layout(tp=self.tp, ep=self.ep, etp=self.etp, sharding="ddp", sequence_parallel=False)

    def expert_slots(self, model: Model) -> int:
        """The experts on one rank. Where they do not share out evenly, copies fill the spare slots."""
        return ceil_div(model.experts, self.ep)
