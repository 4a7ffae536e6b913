"""One sentence on what holds a step back."""

from planner.sim.result import Memory, Step

KERNELS = {
    "gemm": "dense GEMMs",
    "experts": "expert GEMMs",
    "attention": "attention",
    "memory_bound": "memory-bound kernels",
}
OVERHEADS = {
    "recompute": "recomputing activations",
    "host": "waiting for the host to launch kernels",
    "bubble": "the pipeline bubble",
    "optimizer": "the optimizer step",
    "tp": "exposed tensor-parallel traffic",
    "cp": "exposed context-parallel traffic",
    "ep": "exposed expert dispatch and combine",
    "pp": "exposed sends between stages",
    "dp": "waiting for weight gathers and gradient reductions",
    "offload": "waiting for the host to take and return what is offloaded",
    "slowest_gpu": "waiting for the slowest GPU",
}
MEMORY_PARTS = {"optimizer": "optimizer state", "gathered": "gathered weights", "runtime": "the CUDA runtime"}


def bottleneck(memory: Memory, step: Step) -> str:
    if not memory.fits_gpu:
        return _does_not_fit(memory)
    if not memory.fits_host:
        return f"Memory: what is offloaded does not fit in the host, by {memory.over_gib:,.1f} GiB a GPU."
    shares = {name: seconds / step.time_s for name, seconds in step.breakdown_s.items()}
    largest = max(OVERHEADS, key=lambda name: shares[name])
    overhead, share, compute = OVERHEADS[largest], shares[largest], shares["compute"]
    if share > compute:
        return f"{overhead.capitalize()} takes {share:.0%} of the step, and compute only {compute:.0%}."
    kernels = KERNELS[max(step.kernels_s, key=lambda kind: step.kernels_s[kind])]
    worst = f"the largest overhead is {overhead}, at {share:.0%}"
    return f"Compute takes {compute:.0%} of the step, led by {kernels}; {worst}."


def _does_not_fit(memory: Memory) -> str:
    part = max(memory.breakdown_gib, key=lambda name: memory.breakdown_gib[name])
    largest = f"the largest part is {MEMORY_PARTS.get(part, part)}, at {memory.breakdown_gib[part]:,.1f} GiB"
    return f"Memory: it does not fit, by {memory.peak_gib - memory.capacity_gib:,.1f} GiB a GPU; {largest}."
