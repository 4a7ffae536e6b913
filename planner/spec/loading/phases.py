"""The `[[phase]]` tables of a programme, before they are validated.

The key `phase` takes three forms: a list of phases, a table of changes to phases by name, or the name of one phase to
run alone. Here `written` is always the value of that key.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from planner.files.errors import ScenarioError, did_you_mean, refuse, shown
from planner.files.tree import Tree, flattened, merged, nested, without

MAX_PHASES = 32
REQUIRED_KEYS = ("cluster.system", "cluster.gpus", "training.seq_len", "training.global_batch")


@contextmanager
def inside(name: str) -> Iterator[None]:
    """Prefix the phase's name to any error in the block."""
    try:
        yield
    except ScenarioError as error:
        raise type(error)(f"phase {name}: {error}") from None


def named(written: object) -> dict[str, Tree]:
    """Each phase's overrides, under its `name` or else its number, from 1."""
    if written is None:
        return {}
    if not (
        isinstance(written, list)
        and 0 < len(written) <= MAX_PHASES
        and all(isinstance(phase, dict) for phase in written)
    ):
        raise refuse("phase", written, f"must be a list of 1 to {MAX_PHASES} tables, each under [[phase]]")

    phases: dict[str, Tree] = {}
    for number, phase in enumerate(written, start=1):
        name = phase.get("name", str(number))
        if not isinstance(name, str) or not name.strip() or name in phases:
            raise refuse("phase.name", name, "must be text, and differ from the other phases' names")
        for key in ("phase", "extends", "format"):
            if key in phase:
                raise ScenarioError(f"phase {name}: {key} belongs at the top of the file, and not in a phase.")
        phases[name] = without(phase, "name")
    return phases


def each(written: object, change: Callable[[Tree], Tree]) -> object:
    """The value of `phase`, in any of its forms, with `change` applied to each phase's table."""
    if isinstance(written, str | int):
        return written
    if isinstance(written, dict):
        changed = dict(written)
        for name, phase in written.items():
            if isinstance(phase, dict):
                changed[name] = change(phase)
        return changed
    if written is None:
        written = []  # so that an explicit null is refused
    return [{"name": name} | change(phase) for name, phase in named(written).items()]


def is_name(written: object) -> bool:
    """Whether the value of `phase` picks one phase."""
    return isinstance(written, str | int) and str(written).lower() != "auto"


def pick(written: object, name: str) -> Tree:
    """The overrides of the phase with this name."""
    phases = named(written)
    if name in phases:
        return phases[name]
    if phases:
        hint = did_you_mean(name, phases) or f" The phases are {', '.join(phases)}."
    else:
        hint = " The scenario has no [[phase]] tables."
    raise ScenarioError(f"phase: none is named {shown(name)}.{hint}")


def amended(written: object, changes: Tree, merge: Callable[[Tree, Tree], Tree]) -> list[Tree]:
    """The list of phases after `changes`, which maps a phase's name to its overrides, as `phase.NAME.key` does."""
    phases = named(written)
    if not phases:
        raise ScenarioError("phase: there are no phases to change. Start each phase with [[phase]], in two brackets.")
    for name, change in changes.items():
        phase = pick(written, name)
        if not isinstance(change, dict):
            raise refuse(f"phase.{name}", change, f"must be a table, as in phase.{name}.training.tokens=1T")
        phases[name] = merge(phase, change)
    return [{"name": name} | phase for name, phase in phases.items()]


def with_required_keys(tree: Tree) -> Tree:
    """A scenario whose base can be built: a required key that only the phases give, all of them, takes the first's."""
    phases = [flattened(phase) for phase in named(tree.get("phase")).values()]
    if not phases:
        return tree
    for key in REQUIRED_KEYS:
        section, _ = key.split(".")
        base_lacks_it = isinstance(tree.get(section, {}), dict) and key not in flattened(tree)
        if base_lacks_it and all(key in phase for phase in phases):
            tree = merged(tree, nested(key, phases[0][key]))
    return tree
