"""The cells of a comparison: each alternative in each case, checked and read as a scenario."""

from dataclasses import dataclass, field

from planner.files.errors import ScenarioError, shown
from planner.files.tree import Tree, flattened
from planner.studies.sweeps import grid, questions
from planner.studies.sweeps.questions import Of
from planner.studies.sweeps.study_file import MAX_ALTERNATIVES, Study
from planner.studies.sweeps.tasks import Question, Reply


@dataclass
class Cell:
    """One alternative in one case of the comparison, with the answers found for it so far."""

    case: str
    name: str
    scenario: grid.ScenarioOrError
    overrides: Tree
    brief: bool = False
    replies: dict[Question, Reply] = field(default_factory=dict)


def checked_axes(study: Study, over: grid.Over, overrides: Tree) -> grid.Axes:
    """The axes of `over`, after checking the comparison's size and that every key that is set has an effect."""
    count = _source_count(study) * grid.size(over)
    if count < 2:
        raise ScenarioError(
            "nothing to compare with. Name another scenario, or add --over, such as layout.ep=8,16. "
            "`planner compare` alone lists the shipped studies."
        )
    if count > MAX_ALTERNATIVES:
        raise ScenarioError(
            f"the comparison has {count:,} alternatives, and the limit is {MAX_ALTERNATIVES}. "
            "`planner sweep` takes more."
        )
    axes = grid.checked_axes(over, overrides, study.search, study.size)
    grid.check_keys_have_effect(study.varied, study.search, study.size)
    for key in study.varied:
        if key in axes or key in grid.leaf_keys(overrides):
            raise ScenarioError(f"{key}: the study varies it. To change it, edit a copy of the study's file.")
    return axes


def _source_count(study: Study) -> int:
    return sum(len(alternatives) for alternatives in study.cases.values())


def question_of(study: Study, axes: grid.Axes, overrides: Tree) -> Of:
    """The study's question, or else the one that reads what tells its alternatives and cases apart."""
    sources = [source for alternatives in study.cases.values() for source in alternatives.values()]
    written = [grid.written_keys(source, axes, overrides) for source in sources]
    varied = grid.varied_keys(axes)
    of = study.of
    if of is None and not study.size:
        inferred = questions.infer([*varied, *questions.differing_keys(written)], written)
        of = None if inferred == "run" or (inferred == "plan" and study.search) else inferred
    question = questions.choose(of, varied, written)
    grid.check_options(question, overrides, study.search, study.size)
    return question


def read_cells(study: Study, axes: grid.Axes, overrides: Tree, of: Of) -> list[Cell]:
    """Read each of the study's scenarios at each point of the axes."""
    points = grid.points(axes)
    points_are_alternatives = _source_count(study) == 1
    cells = {}  # by case and name, so that no two share a heading
    for case, alternatives in study.cases.items():
        for name, source in alternatives.items():
            scenarios = list(grid.read_points(source, axes, overrides, of))
            for point, scenario in zip(points, scenarios, strict=True):
                given = _set_by_study(study, scenario) | overrides | point
                if points_are_alternatives:
                    cell = Cell("", _label(point, always_keyed=False), scenario, given)
                else:
                    cell = Cell(_case_name(case, point), name, scenario, given)
                    cell.brief = case in study.brief_cases
                cells[cell.case, cell.name] = cell
    return list(cells.values())


def _set_by_study(study: Study, scenario: grid.ScenarioOrError) -> Tree:
    written = {} if isinstance(scenario, str) else flattened(scenario.written)
    return {key: written[key] for key in study.varied if key in written}


def _case_name(study_case: str, point: Tree) -> str:
    parts = [study_case, _label(point, always_keyed=True)]
    return ", ".join(part for part in parts if part)


def _label(point: Tree, always_keyed: bool) -> str:
    """A point as text, such as "b300 ep=8". A value that is a name goes without its key, unless `always_keyed`."""
    words = []
    for key, value in point.items():
        short_key = key.rpartition(".")[2]
        if not isinstance(value, str):
            words.append(f"{short_key}={shown(value)}")
        elif value[:1].isalpha() and not always_keyed:
            words.append(value)
        else:
            words.append(f"{short_key}={value}")
    return " ".join(words)
