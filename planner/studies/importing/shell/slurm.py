"""What `#SBATCH` lines ask for, as the variables that Slurm would set."""

import re

_DIRECTIVE = re.compile(r"^[ \t]*#SBATCH[ \t]+([^#\n]*)", re.MULTILINE)
_OPTION = re.compile(r"(--[\w-]+|-[A-Za-z])[= \t]*([^\s-]\S*)?")
_VARIABLES = {
    "--nodes -N": "SLURM_NNODES SLURM_JOB_NUM_NODES",
    "--ntasks -n": "SLURM_NTASKS SLURM_NPROCS",
    "--ntasks-per-node": "SLURM_NTASKS_PER_NODE",
    "--gpus-per-node --gres": "SLURM_GPUS_PER_NODE SLURM_GPUS_ON_NODE",
    "--gpus -G": "SLURM_GPUS",
}
GPU_TYPE = "SLURM_GPU_TYPE"
"""Not one of Slurm's own: the type in a request such as `--gres=gpu:h100:8`."""


def slurm_variables(script: str) -> dict[str, str]:
    variables: dict[str, str] = {}
    for option, value in _OPTION.findall(" ".join(_DIRECTIVE.findall(script))):
        *kinds, count = value.strip("\"'").split(":")
        if option == "--gres" and kinds[:1] != ["gpu"]:
            continue
        for options, names in _VARIABLES.items():
            if option in options.split() and count:
                variables |= dict.fromkeys(names.split(), count)
                if kinds and kinds[-1] != "gpu":
                    variables[GPU_TYPE] = kinds[-1]
    nodes, tasks = variables.get("SLURM_NNODES", ""), variables.get("SLURM_NTASKS_PER_NODE", "")
    if re.fullmatch(r"[0-9]{1,9} [0-9]{1,9}", f"{nodes} {tasks}"):
        variables.setdefault("SLURM_NTASKS", str(int(nodes) * int(tasks)))
    return variables
