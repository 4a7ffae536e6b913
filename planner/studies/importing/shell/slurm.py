"""What `#SBATCH` lines, `sbatch` and `srun` ask for, as the variables that Slurm would set."""

import re
from collections.abc import Mapping
from itertools import takewhile

_DIRECTIVE = re.compile(r"^[ \t]*#SBATCH[ \t]+([^#\n]*)", re.MULTILINE)
_COMMAND = re.compile(r"^[ \t]*[^#\s]", re.MULTILINE)
_PROGRAM = re.compile(r"(?!-)(.*/)?(python[\d.]*|torchrun|bash|sh|env|.*\.(py|sh|sbatch|slurm))")
_OPTION = re.compile(r"(?<!\S)(--[\w-]+|-[A-Za-z])[= \t]*([^\s-]\S*)?")
NODES, TASKS, TASKS_PER_NODE = "SLURM_NNODES", "SLURM_NTASKS", "SLURM_NTASKS_PER_NODE"
_VARIABLES = {
    "--nodes -N": f"{NODES} SLURM_JOB_NUM_NODES",
    "--ntasks -n": f"{TASKS} SLURM_NPROCS",
    "--ntasks-per-node --tasks-per-node": TASKS_PER_NODE,
    "--ntasks-per-gpu": "SLURM_NTASKS_PER_GPU",
    "--gpus-per-node --gres": "SLURM_GPUS_PER_NODE SLURM_GPUS_ON_NODE",
    "--gpus -G": "SLURM_GPUS",
}
GPU_TYPE = "SLURM_GPU_TYPE"
"""Not one of Slurm's own: the type in a request such as `--gres=gpu:h100:8`."""
STEP = "SLURM_STEP_ID"
"""It is set only in what `srun` starts."""


def _directives(script: str) -> tuple[list[str], list[str]]:
    """Those that Slurm reads, and those after the first command, which it takes for comments."""
    first = _COMMAND.search(script)
    end = first.start() if first else len(script)
    return _DIRECTIVE.findall(script[:end]), _DIRECTIVE.findall(script[end:])


def late_directives(script: str) -> list[str]:
    """The requests for nodes, tasks or GPUs that have no effect where they stand. A here-document has its own start."""
    own_lines = script.partition("<<")[0]
    return [line.strip() for line in _directives(own_lines)[1] if _requested(line)]


def job_variables(script: str, submitted: Mapping[str, str]) -> dict[str, str]:
    """`submitted` is what the options of `sbatch` ask for, and they win over the script's lines."""
    return _with_tasks(_requested(" ".join(_directives(script)[0])) | dict(submitted))


def options_of(words: list[str]) -> dict[str, str]:
    """What the words after `sbatch` or `srun` ask for."""
    return _requested(" ".join(takewhile(lambda word: not _PROGRAM.fullmatch(word), words)))


def step_variables(words: list[str], job: Mapping[str, object]) -> dict[str, str]:
    """The variables that change in what `srun` starts. It may take only a part of the job's allocation."""
    step = options_of(words)
    if step.keys() & {NODES, TASKS_PER_NODE}:
        step = _with_tasks({name: str(job[name]) for name in (NODES, TASKS_PER_NODE) if name in job} | step)
        is_narrower = step.get(NODES) != job.get(NODES)
        step = (dict.fromkeys((TASKS, "SLURM_GPUS"), "") if is_narrower else {}) | step
    return step | {STEP: "0"}


def _requested(options: str) -> dict[str, str]:
    variables: dict[str, str] = {}
    for option, value in _OPTION.findall(options):
        *kinds, count = value.strip("\"'").split(":")
        if option == "--gres" and kinds[:1] != ["gpu"]:
            continue
        for spellings, names in _VARIABLES.items():
            if option in spellings.split() and count:
                variables |= dict.fromkeys(names.split(), count)
                if kinds and kinds[-1] != "gpu":
                    variables[GPU_TYPE] = kinds[-1]
    return variables


def _with_tasks(variables: dict[str, str]) -> dict[str, str]:
    nodes, tasks = variables.get(NODES, ""), variables.get(TASKS_PER_NODE, "")
    if re.fullmatch(r"[0-9]{1,9} [0-9]{1,9}", f"{nodes} {tasks}"):
        return {TASKS: str(int(nodes) * int(tasks))} | variables
    return variables
