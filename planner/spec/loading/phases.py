"""The `[[phase]]` tables of a programme, as they are written: their names, and changes to one of them by name."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from planner.files.errors import ScenarioError, did_you_mean, refuse, shown
from planner.files.tree import Tree, flattened, merged, nested

MAX_PHASES = 32
REQUIRED = ("cluster.system", "cluster.gpus", "training.seq_len", "training.global_batch")


@contextmanager
def inside(name: str) -> Iterator[None]:
    """Put the phase's name before any error about it."""
    try:
        yield
    except ScenarioError as error:
        raise type(error)(f"phase {name}: {error}") from None


def named(written: object) -> dict[str, Tree]:
    """Each phase's overrides, under its `name` or else its number."""
    if written is None:
        return {}
    if not (isinstance(written, list) and 0 < len(written) <= MAX_PHASES and all(isinstance(p, dict) for p in written)):
        raise refuse("phase", written, f"must be a list of 1 to {MAX_PHASES} tables, each under [[phase]]")
    found: dict[str, Tree] = {}
    for number, phase in enumerate(written, 1):
        name = phase.get("name", str(number))
        if not isinstance(name, str) or not name.strip() or name in found:
            raise refuse("phase.name", name, "must be text, and differ from the other phases' names")
        for key in phase.keys() & {"phase", "extends", "format"}:
            raise ScenarioError(f"phase {name}: {key} belongs at the top of the file, and not in a phase.")
        found[name] = {key: value for key, value in phase.items() if key != "name"}
    return found


def each(written: object, change: Callable[[Tree], Tree]) -> object:
    """A list of phases, or a table of changes to phases, with `change` made to each."""
    if isinstance(written, dict):
        return {name: change(phase) if isinstance(phase, dict) else phase for name, phase in written.items()}
    if isinstance(written, str | int):
        return written
    written = [] if written is None else written
    return [{"name": name} | change(phase) for name, phase in named(written).items()]


def is_name(value: object) -> bool:
    """Whether the value of `phase` picks one phase."""
    return isinstance(value, str | int) and str(value).lower() != "auto"


def one(written: object, name: str) -> Tree:
    phases = named(written)
    if name not in phases:
        hint = did_you_mean(name, phases) or f" The phases are {', '.join(phases)}." * bool(phases)
        raise ScenarioError(f"phase: none is named {shown(name)}.{hint or ' The scenario has no [[phase]] tables.'}")
    return phases[name]


def amended(written: object, changes: Tree, laid_over: Callable[[Tree, Tree], Tree]) -> list[Tree]:
    """The phases after `phase.NAME.key = value`."""
    phases = named(written)
    if not phases:
        raise ScenarioError("phase: there are no phases to change. Start each phase with [[phase]], in two brackets.")
    for name, change in changes.items():
        phase = one(written, name)
        if not isinstance(change, dict):
            raise refuse(f"phase.{name}", change, f"must be a table, as in phase.{name}.training.tokens=1T")
        phases[name] = laid_over(phase, change)
    return [{"name": name} | phase for name, phase in phases.items()]


def completed(tree: Tree) -> Tree:
    """The base, with the first phase's value for each required key that every phase gives and the base does not."""
    phases = [flattened(phase) for phase in named(tree.get("phase")).values()]
    for key in REQUIRED if phases else ():
        section = tree.get(key.partition(".")[0], {})
        if isinstance(section, dict) and key not in flattened(tree) and all(key in phase for phase in phases):
            tree = merged(tree, nested(key, phases[0][key]))
    return tree
