"""What an answer has to say where LoRA or offload does the opposite of what a user expects."""

from collections.abc import Iterator
from dataclasses import replace

from planner.mesh.job import Job
from planner.workload.params import cached_weight_bytes
from planner.workload.recompute_cost import lora_keeps_more

MANY_EXPERTS = 8  # on a rank


def about_finetuning(job: Job) -> Iterator[str]:
    scenario = job.scenario
    training, stack = scenario.training, scenario.stack
    experts = scenario.model.experts // scenario.layout.ep
    loops = stack.habits.looped_experts and not stack.fused_moe
    if training.lora_rank and "experts" in training.lora_targets and loops and experts >= MANY_EXPERTS:
        yield (
            f"This stack launches the adapters of a rank's {experts} experts one by one, which can make LoRA slower "
            "than full training. To avoid that, leave experts out of training.lora_targets."
        )
    if lora_keeps_more(scenario):
        yield f"Adapters save their inputs in BF16, which takes more than full training in {training.precision} does."
    on_the_gpu = replace(scenario, training=training.model_copy(update={"offload": ()}))
    if scenario.layout.sharding != "fsdp" and cached_weight_bytes(scenario) > cached_weight_bytes(on_the_gpu):
        yield (
            f"An offloaded optimizer rules out --fp8-param-gather, so {training.precision} weights are kept beside the "
            "BF16 ones. That can take more memory than the offload frees."
        )
