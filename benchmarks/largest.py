"""The CPU time of stragglers on large jobs, and of input at the limits on a simulation's work."""

import time

from measure import show

import planner

FAULTS = {
    "slow GPU": {"simulation.slow_gpus.3": 0.5},
    "slow NIC": {"simulation.slow_nics.3": 0.5},
    "slow NVLink": {"simulation.slow_nvlinks.3": 0.5},
    "hot expert": {"simulation.hot_expert": 8},
}
UNLIKE_FAULTS = {"simulation.slow_gpus.3": 0.5, "simulation.slow_nics.300": 0.5}
TWO_SLOW_GPUS = {"simulation.slow_gpus.3": 0.5, "simulation.slow_gpus.1000": 0.5}  # in different stages and pipelines
DEEPSEEK = {
    "model": "deepseek-v3",
    "cluster": {"system": "h800", "gpus": 2048},
    "training": {"seq_len": 4096, "global_batch": 15360, "precision": "fp8-block"},
    "layout": {"pp": 16, "ep": 64, "sharding": "zero1", "schedule": "dualpipe"},
    "stack": {"dispatcher": "deepep", "ep_overlap": True},
}
JOBS = {
    "composer-2.5": {"extends": "composer-2.5"},
    "on 1,048,576 GPUs": {"extends": "composer-2.5", "cluster": {"gpus": 2**20}, "training": {"global_batch": 2**21}},
    "DeepSeek-V3, pp = 16": DEEPSEEK,
}


def cpu_s(source: object, overrides: dict[str, object]) -> float:
    """To load and to simulate, or to refuse."""
    start = time.process_time()
    try:
        planner.simulate(planner.load(source, overrides))
    except planner.ScenarioError as error:
        print(f"refused: {error}")
    return time.process_time() - start


def deep_pipeline(pp: int, vpp: int) -> dict[str, object]:
    layout = {"layout.pp": pp, "layout.vpp": vpp}
    return {"cluster.gpus": 8 * pp, "model.layers": pp * vpp, "training.global_batch": 16000} | layout


def main() -> None:
    cpu_s("one-node", {})  # the imports
    for name, job in JOBS.items():
        for fault, overrides in FAULTS.items():
            show(f"{name}, {fault} (CPU s)", cpu_s(job, overrides), at_most=5)
    show("composer-2.5, a slow GPU and another's NIC (CPU s)", cpu_s("composer-2.5", UNLIKE_FAULTS), at_most=5)
    show("DeepSeek-V3, two slow GPUs (CPU s)", cpu_s(DEEPSEEK, TWO_SLOW_GPUS), at_most=5)
    show("pp = 50, vpp = 8: 200,000 passes (CPU s)", cpu_s("one-node", deep_pipeline(50, 8)), at_most=10)
    show("pp = 256, vpp = 8: refused (CPU s)", cpu_s("one-node", deep_pipeline(256, 8)), at_most=1)


if __name__ == "__main__":
    main()
