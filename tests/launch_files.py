"""Launch scripts and logs for the importer's tests, written in the frameworks' formats."""

import planner

SMALL_GPT = (
    "--num-layers 4 --hidden-size 512 --num-attention-heads 8 --vocab-size 4096 --seq-length 512 "
    "--micro-batch-size 2 --global-batch-size 64 --bf16"
)
H100 = {"cluster.system": "h100"}
DUMP = {
    "num_layers": 4,
    "hidden_size": 512,
    "num_attention_heads": 8,
    "group_query_attention": False,
    "num_query_groups": 1,
    "num_experts": None,
    "moe_router_topk": 2,
    "padded_vocab_size": 4096,
    "seq_length": 512,
    "micro_batch_size": 2,
    "global_batch_size": 64,
    "tensor_model_parallel_size": 2,
    "bf16": True,
    "world_size": 8,
}
TITAN_TOML = """\
[model]
name = "llama3"
flavor = "8B"

[training]
local_batch_size = 2
seq_len = 4096

[activation_checkpoint]
mode = "full"
"""


def step_line(step, ms, batch=64, skipped=0):
    return (
        f" [2025-01-01 00:00:00] iteration {step:8}/ 1000 | elapsed time per iteration (ms): {ms}"
        f" | global batch size: {batch} | lm loss: 1.0E+01 | number of skipped iterations: {skipped} |\n"
    )


def memory_line(rank, step, mib):
    return (
        f"[Rank {rank}] (after {step} iterations) memory (MB) | allocated: 1.0 | max allocated: {mib}.0 | "
        f"reserved: 1.0 | max reserved: {2 * mib}.0"
    )


def megatron_log(times_ms=(9000, 500, 500, 500, 500), **changes):
    dump = "".join(f"  {name} {'.' * (48 - len(name))} {value}\n" for name, value in (DUMP | changes).items())
    steps = "".join(step_line(step, ms) for step, ms in enumerate(times_ms, 1))
    return f"{'-' * 24} arguments {'-' * 24}\n{dump}{'-' * 20} end of arguments {'-' * 21}\n{steps}"


def titan_log(rates=(100, 4096, 4096, 4096), mesh="1-D device mesh with ['dp_shard'], [8]"):
    lines = [
        f"Building {mesh}",
        "CUDA capacity: NVIDIA H200 with 139.81GiB memory",
        "Model llama3 8B size: 8,030,261,248 total parameters",
        "Trainer is initialized with local batch size 2, global batch size 16, sequence length 4096",
        *(f"step: {10 * n:2}  loss: 9.0  memory: 50.00GiB(35%)  tps: {rate:,}" for n, rate in enumerate(rates, 1)),
    ]
    return "".join(f"[rank0]:[titan] 2025-01-01 00:00:00,000 - root - INFO - {line}\n" for line in lines)


def imported(folder, files, overrides=H100, **env):
    """`files` is one script, or the text of each file by its name."""
    files = {"train.sh": files} if isinstance(files, str) else files
    for name, text in files.items():
        (folder / name).write_text(text, errors="replace")
    return planner.import_run([folder / name for name in files], overrides, env=env)
