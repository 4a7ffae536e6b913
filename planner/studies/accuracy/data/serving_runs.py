"""Published serving runs, read from scenarios/measured/serving-runs.toml."""

from typing import Literal, NamedTuple

from planner.files.tree import Tree, merged
from planner.spec.loading.profiles import shipped_table
from planner.spec.loading.scenario import read_scenario
from planner.spec.loading.serving import PLACEHOLDERS
from planner.spec.scenario import Scenario

RUNS_FILE = "scenarios/measured/serving-runs.toml"
PHASES_BY_BASIS = {
    "input": "prefill",
    "output": "decode",
    "total": "prefill and decode",
}  # the phases that each `basis` measures


class Fleet(NamedTuple):
    """Separate pools of fixed sizes, which may not be in balance, and the requests that are in them or queued."""

    prefill_gpus: int
    decode_gpus: int
    requests: int


class ServingRun(NamedTuple):
    """A published serving throughput. `basis` says which tokens it counts; input tokens include prefix cache hits."""

    id: str
    publisher: str
    source: str
    basis: Literal["input", "output", "total"]
    tokens_per_s_per_gpu: float
    scenario: Scenario
    fleet: Fleet | None = None

    @property
    def includes_prefill(self) -> bool:
        return self.basis in ("input", "total")

    @property
    def includes_decode(self) -> bool:
        return self.basis in ("output", "total")


def read_serving_runs() -> list[ServingRun]:
    return [_serving_run(row) for row in shipped_table(RUNS_FILE)["run"]]


def _serving_run(row: Tree) -> ServingRun:
    basis, rate = row["basis"], row["tokens_per_s_per_gpu"]
    if basis == "served":  # output tokens, on GPUs that prefill too
        basis, rate = "total", rate * (1 + row["inference"]["input_len"] / row["inference"]["output_len"])
    if basis not in PHASES_BY_BASIS:
        raise ValueError(f"{RUNS_FILE}: {row['id']} has the unknown basis {basis!r}.")
    tables = {
        "model": row["model"],
        "cluster": {"system": row["system"]},
        "inference": row["inference"],
    }
    return ServingRun(
        id=row["id"],
        publisher=row["publisher"],
        source=row["source"],
        basis=basis,
        tokens_per_s_per_gpu=rate,
        scenario=read_scenario(merged(PLACEHOLDERS, tables)),
        fleet=Fleet(**row["fleet"]) if "fleet" in row else None,
    )
