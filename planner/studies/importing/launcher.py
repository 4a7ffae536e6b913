"""The one command of the user's scripts that starts training, and the GPUs that it starts on."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import dropwhile, pairwise
from pathlib import Path, PurePosixPath

from planner.files.errors import ScenarioError
from planner.files.tree import TOO_DEEP
from planner.spec.loading import catalog, profiles
from planner.studies.importing.draft import Draft
from planner.studies.importing.megatron.flags import is_mapped
from planner.studies.importing.shell.script import Command, Shell
from planner.studies.importing.shell.slurm import GPU_TYPE, NODES, STEP, TASKS, TASKS_PER_NODE
from planner.studies.importing.shell.variables import items_of
from planner.studies.importing.unresolved import NAMELESS, names_in, option_for, readable, without_holes

_PROGRAM = re.compile(r"(.*/)?(\w[\w.-]*\.py|torchtitan\.train|run_train\.sh)")
_TITAN_WORD = re.compile(r"torchtitan[./]train|--job\.config.file|(.*/)?run_train\.sh$")
_LAUNCHERS = ("torchrun", "torch.distributed.run", "torch.distributed.launch")
_SPAWNS = re.compile(r"(.*/)?(deepspeed|accelerate|ray|run_train\.sh)")  # a rank for each GPU that it finds
_NODES = ("nnodes", "num-nodes", "actor-num-nodes")
_GPUS_PER_NODE = ("nproc-per-node", "num-gpus", "actor-num-gpus-per-node")


@dataclass
class Launch:
    """A command, cut at the program's name: the launcher's words, and the program's own."""

    launcher: list[str] = field(default_factory=list)
    arguments: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    documents: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    questions: dict[str, str] = field(default_factory=dict)

    @property
    def is_torchtitan(self) -> bool:
        return any(map(_TITAN_WORD.match, self.launcher + self.arguments))

    @property
    def is_swift(self) -> bool:
        return self.launcher[-2:-1] == ["megatron"]

    @property
    def titan_config(self) -> str | None:
        """The TOML config that torchtitan is given, or the name of its recipe."""
        return self.option("job.config-file", "config") or self.variables.get("CONFIG_FILE")

    def option(self, *names: str) -> str | None:
        """The value of the first of these options that the command has."""
        words = [part for word in self.launcher + self.arguments for part in word.split("=", 1)]
        for word, value in pairwise(words):
            if word.startswith("--") and word[2:].replace("_", "-") in names:
                return value
        return None


def starts_training(words: list[str]) -> bool:
    flags = [word.partition("=")[0] for word in words if word.startswith("--")]
    is_named = any(_TITAN_WORD.match(word) or re.search(r"pretrain_\w+\.py$", word) for word in words)
    is_other_tool = words[0] in ("cp", "mv", "ls", "cd", "sed", "grep", "pkill", "pgrep", "chmod", "git", "rm")
    is_conversion = any(re.search(r"(convert|preprocess)[\w-]*\.(py|sh)$", word) for word in words)
    return not is_other_tool and not is_conversion and (is_named or sum(map(is_mapped, flags)) >= 2)


def cut(words: list[str]) -> Launch:
    for index, word in enumerate(words):
        if word == "megatron" and words[index + 1 : index + 2] in (["sft"], ["pt"], ["rlhf"]):
            return Launch(words[: index + 2], words[index + 2 :])
        if _PROGRAM.fullmatch(word):
            return Launch(words[: index + 1], words[index + 1 :])
        if word.startswith("--") and is_mapped(word.partition("=")[0]):
            return Launch(words[:index], words[index:])
    return Launch(words, [])


def read_scripts(scripts: Mapping[Path, str], env: Mapping[str, str], used: set[str]) -> Launch:
    """The launch in scripts that may source or call each other. The names of `env` that count are added to `used`."""
    files = {path.name: text for path, text in scripts.items()}
    shells, errors = {}, {}
    for path, text in scripts.items():
        shell = shells[path] = Shell(env, files, starts_training)
        if re.match(r"(\s*#.*\n)*+\s*--\w", text):  # flags alone, perhaps one to a line
            text = f"flags=(\n{text}\n)\ntrain.py ${{flags[@]}}"
        try:
            with profiles.inside(path):
                try:
                    shell.read(re.sub(r"\A\s*\$ ", "", text))
                except RecursionError:
                    raise ScenarioError(f"{TOO_DEEP}.") from None
        except ScenarioError as error:
            errors[path] = error
    included = {name for path, shell in shells.items() for name in shell.included if name != path.name}
    outermost = [path for path in scripts if path.name not in included] or list(scripts)
    for path in outermost:
        if path in errors:
            raise errors[path]
        if not shells[path].commands and (len(outermost) > 1 or not _variables_with_flags(shells[path])):
            rule = "no command in it starts Megatron, ms-swift or torchtitan, and no other file given sources it."
            raise ScenarioError(rule).at(path)
    if len(outermost) > 1:
        raise ScenarioError(f"{outermost[0]} and {outermost[1]} each start a job. Import one run at a time.")
    shell = shells[outermost[0]]
    used |= shell.variables.used
    return _launch(shell, outermost[0])


def _variables_with_flags(shell: Shell) -> dict[str, list[str]]:
    words = {name: " ".join(items_of(value)).split() for name, value in shell.variables.values.items()}
    return {name: flags for name, flags in words.items() if any(w.startswith("--") and is_mapped(w) for w in flags)}


def _launch(shell: Shell, path: Path) -> Launch:
    holders = {} if shell.commands else _variables_with_flags(shell)
    flags = [word for words in holders.values() for word in words]
    command = shell.commands[0] if shell.commands else Command(flags, shell.variables.values, [])
    launch = Launch([], flags) if holders else cut(command.words)
    if holders:
        launch.notes.append(f"{path.name} starts no job. Its flags are taken from {', '.join(holders)}.")
    launch.variables = {name: value for name, value in command.variables.items() if isinstance(value, str)}
    launch.documents = shell.documents
    _ask_which_command(launch, shell.commands, path)
    if launch.launcher[-1:] and launch.launcher[-1].endswith(".sh") and not launch.is_torchtitan:
        launch.questions[readable(launch.launcher[-1])] = f"{path.name} calls it, and it may add flags"
    if shell.cut_off:
        launch.notes.append(
            f"Bash ends the command before {shell.cut_off[0]}, so the flags from there on are not used. "
            "Look for a comment, or a space after a backslash, on the line before."
        )
    if shell.late_directives:
        late = " ".join(dict.fromkeys(map(readable, shell.late_directives)))
        launch.notes.append(f"Slurm reads no #SBATCH line after the first command, so {late} is not used.")
    if shell.lacks_options:
        launch.notes.append(f"{path.name} reads options, and is given none. Add them with --env 1=... --env 2=...")
    if shell.missing:
        launch.notes.append(f"{path.name} sources {', '.join(shell.missing)}: not given, so taken to set nothing.")
    unset = shell.variables.taken_as_unset
    defaults = [f"{name}={readable(value)}" for name, value in unset.items() if not _is_plumbing(name, value)]
    if defaults:
        launch.notes.append(f"Taken as unset, with the script's defaults (change with --env): {' '.join(defaults)}")
    return launch


def _is_plumbing(name: str, default: str) -> bool:
    return "/" in default or bool(re.search("ADDR|PORT|RANK$|PATH|DIR|WANDB|KEY|TOKEN$", name))


def _ask_which_command(launch: Launch, commands: list[Command], path: Path) -> None:
    jobs = [cut(command.words) for command in commands]
    if len({(*job.arguments, job.option(*_NODES) or "1", job.option(*_GPUS_PER_NODE)) for job in jobs}) < 2:
        return
    names = [name for command in commands for name in command.undecided if name != NAMELESS]
    if not names:
        raise ScenarioError("it starts several different jobs. Keep one, or import that job's log.").at(path)
    launch.questions |= {option_for(name): "it decides which job the script starts" for name in names}


def note_other_config(named: str | None, given: Path | None, draft: Draft) -> None:
    """`named` is the config's path as the command has it."""
    name = PurePosixPath(named or "").name
    if given and name and not names_in(name) and name != given.name:
        draft.notes.append(f"The command names {name}, and {given.name} is read in its place. Check that it is a copy.")


def read_cluster(launch: Launch, draft: Draft) -> None:
    """The GPUs, where no log has stated them."""
    system = catalog.shipped_name("system", launch.variables.get(GPU_TYPE, ""))
    if system:
        draft.assume("cluster.system", system, "the type of GPU that the job asks Slurm for")
    if draft.value("cluster.gpus") is not None:
        return
    factors = _gpu_factors(launch)
    for name in names_in(factors):
        if name != NAMELESS:
            draft.questions[option_for(name)] = "it gives the GPUs; or use --set cluster.gpus"
    if gpus := _product(factors):
        draft.state("cluster.gpus", gpus)
        allocated = _product(_allocated_gpus(launch))
        if allocated > gpus:
            draft.notes.append(f"The script starts {gpus:,} ranks on the {allocated:,} GPUs that it asks Slurm for.")
    elif not set(names_in(factors)) - {NAMELESS}:
        draft.ask("cluster.gpus", "the files do not say how many GPUs the job has")


def read_node_size(launch: Launch, draft: Draft) -> None:
    """Nodes with fewer GPUs than the system's put more of the traffic on the network."""
    system, factors = draft.system(), _gpu_factors(launch)
    if not system or len(factors) != 2 or not re.fullmatch("[1-9][0-9]?", factors[1]):
        return
    each = int(factors[1])
    if factors[0] == "1" or each >= draft.count("cluster.gpus") or each == system.gpus_per_node:
        return
    if each < system.gpus_per_node == system.gpus_per_domain:
        for key in ("cluster.gpus_per_node", "cluster.gpus_per_domain"):
            draft.assume(key, each, "the ranks that the script starts on a node")
    else:
        draft.notes.append(f"The script starts {each} ranks on a node, but the system has {system.gpus_per_node}.")


def _unknown_options(launch: Launch) -> str:
    """The variables without a value that stand where torchrun's options do, and so may hold `--nnodes`."""
    words = dropwhile(lambda word: not word.endswith(_LAUNCHERS), launch.launcher)
    pairs = [(before, word) for before, word in pairwise(words) if not before.startswith("-") or "=" in before]
    return "".join(word for _, word in pairs if not without_holes(word) and re.search("ARG|OPT|FLAG", word.upper()))


def _gpu_factors(launch: Launch) -> list[str]:
    variables = launch.variables
    nodes, each = launch.option(*_NODES), launch.option(*_GPUS_PER_NODE)
    slurm_nodes = variables.get(NODES)
    if launch.is_swift:
        return [variables.get("NNODES", slurm_nodes or "1"), variables.get("NPROC_PER_NODE", "")]
    if each and (nodes or any(word.endswith(_LAUNCHERS) for word in launch.launcher)):
        nodes = nodes or variables.get("PET_NNODES") or _unknown_options(launch) or "1"
        return [nodes, variables.get("SLURM_GPUS_PER_NODE", "") if each in ("gpu", "auto") else each]
    if launch.is_torchtitan and "NGPU" in variables and not slurm_nodes:
        return [variables["NGPU"]]
    if any(word in ("-N", "-n", "-np") for word in dropwhile(lambda word: "mpi" not in word, launch.launcher)):
        return []  # mpirun may take only a part of the allocation
    allocated = _allocated_gpus(launch)
    if any(_SPAWNS.fullmatch(word) for word in launch.launcher) or variables.get("SLURM_NTASKS_PER_GPU") == "1":
        return allocated or _tasks(launch)
    if STEP not in variables and not any("mpi" in word for word in launch.launcher):
        return []  # one process, unless the program starts others
    tasks = _tasks(launch)
    if _product(tasks) and _product(tasks) > (_product(allocated) or _product(tasks)):
        return []
    return allocated if _product(allocated) and _product(allocated) == _product(tasks) else tasks


def _allocated_gpus(launch: Launch) -> list[str]:
    variables = launch.variables
    if variables.get("SLURM_GPUS"):
        return [variables["SLURM_GPUS"]]
    if NODES in variables and "SLURM_GPUS_PER_NODE" in variables:
        return [variables[NODES], variables["SLURM_GPUS_PER_NODE"]]
    return []


def _tasks(launch: Launch) -> list[str]:
    """Each is a rank. But one task on each node is also the way to start a program that spawns its own."""
    variables = launch.variables
    nodes, tasks = variables.get(NODES, ""), variables.get(TASKS, "")
    if not tasks:
        return [nodes, variables[TASKS_PER_NODE]] if nodes and TASKS_PER_NODE in variables else []
    if tasks == nodes and _product(_allocated_gpus(launch)) != _product([tasks]):
        return []
    is_even = _product([nodes]) and _product([tasks]) and int(tasks) % int(nodes) == 0
    return [nodes, str(int(tasks) // int(nodes))] if is_even else [tasks]


def _product(factors: list[str]) -> int:
    """It is 0 unless there are factors, and all are numbers."""
    is_known = factors and all(re.fullmatch("[0-9]{1,8}", factor) for factor in factors)
    return math.prod(map(int, factors)) if is_known else 0
