"""Which plans a framework runs as they are, and what a search for such plans starts from. Nothing here simulates."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from planner.files.errors import refuse
from planner.files.tree import Tree
from planner.mesh.job import Job
from planner.spec.loading.scenario import changed
from planner.spec.scenario import Layout, Scenario
from planner.spec.stack import Switches
from planner.studies.frameworks.framework import Framework
from planner.studies.frameworks.launch import NUMERICS_KEYS
from planner.studies.frameworks.limits import FRAMEWORKS, framework_named
from planner.studies.frameworks.unsupported import Change, Unsupported


class Base(NamedTuple):
    """A scenario without a layout as a framework would run it, and the changes that led there, in their order."""

    scenario: Scenario
    changes: tuple[Change, ...] = ()

    @property
    def overrides(self) -> Tree:
        return {change.key: change.value for change in self.changes}

    @property
    def changed_numerics(self) -> list[Change]:
        """The changes to what the model learns."""
        return [change for change in self.changes if change.key in NUMERICS_KEYS]

    def after(self, *changes: Change) -> "Base":
        if not changes:
            return self
        scenario = changed(self.scenario, {change.key: change.value for change in changes})
        latest = {change.key: change for change in self.changes + changes}
        return Base(scenario, tuple(latest.values()))


def base_for(scenario: Scenario, to: str) -> Base:
    """A scenario without a layout, on the stack profile of the framework named `to` and with settings that it has.

    A setting that it lacks only in some layouts stays, and `as_launched` refuses those layouts. The base may set
    `layout.cp_mode`, where the model's attention has only one. Raises a `ScenarioError` if it cannot run the model.
    """
    return bases_for(scenario, to)[0]


def bases_for(scenario: Scenario, to: str) -> list[Base]:
    """`base_for`, and then any other base that opens further layouts.

    There is a second where torchtitan has to change the attention kernel: FlashAttention is the faster, but only
    FlexAttention has CP.
    """
    framework = framework_named(to)
    for part in framework.model_limits(scenario):
        what = "model" if part.key.startswith("model") else "job"
        raise refuse(part.key, part.value, f"{to} cannot run this {what}: {part.reason}")
    base = Base(scenario).after(*_changes_of_stack(scenario, framework, to), *framework.required_layout(scenario))
    return list(_without_missing_settings(base, framework))


def _changes_of_stack(scenario: Scenario, framework: Framework, to: str) -> Iterator[Change]:
    """The framework's profile, with the switches that the scenario's own profile had set."""
    if framework.is_described_by(scenario.stack):
        return
    yield Change("stack.name", framework.stack_name, f"this profile stands for {to}")
    its_stack = changed(scenario, {"stack.name": framework.stack_name}).stack
    for name in Switches.model_fields:
        ours = getattr(scenario.stack, name)
        is_needless = name == "compile" and its_stack.habits.fused_kernels
        if ours and ours != getattr(its_stack, name) and not is_needless:
            yield Change(f"stack.{name}", ours, "as on the scenario's own stack")


def _without_missing_settings(base: Base, framework: Framework) -> Iterator[Base]:
    part = next(framework.setting_limits(_with_every_setting_in_use(base.scenario)), None)
    if part is None:
        yield base
        return
    for way in part.ways_out:
        changes = [Change(key, value, part.reason) for key, value in way.items()]
        yield from _without_missing_settings(base.after(*changes), framework)


def _with_every_setting_in_use(scenario: Scenario) -> Scenario:
    """The scenario with TP, EP and sharding. Its layout need not be legal."""
    return replace(scenario, layout=Layout(tp=2, ep=2 if scenario.model.experts else 1, sharding="zero1"))


def with_implied_settings(scenario: Scenario) -> Base:
    """With what the stack's own profile takes for granted, unless the user has said otherwise: Megatron's FP8 gather.

    It reads no profile again, since a sweep's worker may not have the user's files.
    """
    name, stack_keys = scenario.stack.supports.limits_of, scenario.written["stack"]
    if not name or "gather_dtype" in stack_keys:
        return Base(scenario)
    for part in framework_named(name).setting_limits(_with_every_setting_in_use(scenario)):
        if {"stack.gather_dtype": "fp8"} in part.ways_out:
            stack = scenario.stack.model_copy(update={"gather_dtype": "fp8"})
            written = scenario.written | {"stack": stack_keys | {"gather_dtype": "fp8"}}
            return Base(replace(scenario, stack=stack, written=written), (Change(part.key, "fp8", part.reason),))
    return Base(scenario)


def as_launched(job: Job, to: str) -> Job | None:
    """The job as the framework named `to` runs it, or None if it cannot run that layout with these settings.

    Only two keys may change. `layout.expert_split` becomes what torchtitan derives from the widths: that differs
    from the default only with ep = 1, and moves little but Muon's step. Without CP, `layout.cp_mode` goes back to its
    default, which moves nothing.
    """
    framework = framework_named(to)
    launched = with_derived_layout(job, framework)
    return launched if _runs(launched, framework) else None


def with_derived_layout(job: Job, framework: Framework) -> Job:
    scenario = job.scenario
    derived = framework.derived_layout(job)
    if scenario.layout.cp == 1:
        derived["cp_mode"] = Layout.model_fields["cp_mode"].default
    moved = {name: value for name, value in derived.items() if getattr(scenario.layout, name) != value}
    if not moved:
        return job
    written = scenario.written | {"layout": scenario.written["layout"] | moved}
    return replace(job, scenario=replace(scenario, layout=scenario.layout.model_copy(update=moved), written=written))


def obstacles(job: Job, to: str) -> list[Unsupported]:
    """Why `as_launched` refuses a job on a base: the limits that another layout would avoid."""
    framework = framework_named(to)
    return list(framework.layout_limits(with_derived_layout(job, framework)))


def targets_that_run(job: Job) -> list[str]:
    """The targets for which `planner export` would change nothing and report no gap."""
    return [to for to, framework in FRAMEWORKS.items() if _runs(job, framework)]


def _runs(job: Job, framework: Framework) -> bool:
    return framework.is_described_by(job.scenario.stack) and next(framework.unsupported_parts(job), None) is None
