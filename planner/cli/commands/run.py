"""The commands about one training step: `run`, `muon` and `mesh`."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

import planner
from planner.cli.flags import ScenarioArguments, takes_scenario
from planner.cli.options import AsJson, Force, ScenarioName, SetOption, load, scenario_argument
from planner.cli.output import answer, say
from planner.cli.report import ReportFile, check_report, write_report
from planner.files.errors import ScenarioError
from planner.files.write import check_can_write, write_text

MUON_JSON_KEYS = ("scenario", "optimizer", "fits", "warnings")


@takes_scenario(imports=True)
def run(
    arguments: ScenarioArguments,
    as_json: AsJson = False,
    advice: Annotated[
        bool | None, typer.Option("--advice/--no-advice", help="Simulate changes that would help. Off with --json.")
    ] = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a Chrome trace, for ui.perfetto.dev.")
    ] = None,
    report: ReportFile = None,
    force: Force = False,
) -> None:
    """Simulate one training step.

    Example: planner run composer-2.5 --set training.tokens=1T
    """
    from planner.studies.step.advice import advice_on
    from planner.views.terminal.run import run_screen

    check_report(report, force)
    scenario = planner.load(arguments.source, arguments.overrides)
    if trace:
        for source in (arguments.source, *arguments.launch_files):
            _check_trace_name(trace, source)
        check_can_write(trace)
    result = planner.simulate(scenario)
    if scenario.written["search"]:
        say("note: [search] is for `planner search` and `planner size`. This step has the scenario's own layout.")
    if str(scenario.written["layout"].get("vpp")) == "1" and scenario.layout.vpp > 1:
        say(f"note: layout.vpp = 1 is not used. {scenario.layout.schedule} always has vpp = {scenario.layout.vpp}.")
    if trace:
        _write_trace(trace, scenario)

    # Without --advice or --no-advice, the screen and the report have advice, and the JSON does not.
    print_advice = not as_json if advice is None else advice
    report_advice = report is not None and advice is not False
    suggestions = []
    if print_advice or report_advice:
        suggestions = advice_on(result)
    write_report(report, "run", result, suggestions)

    tree = result.to_dict()
    if print_advice:
        tree["advice"] = [suggestion.to_dict() for suggestion in suggestions]
    answer(as_json, tree, lambda: run_screen(result, suggestions if print_advice else None))


def _check_trace_name(trace: Path, source: object) -> None:
    """A trace replaces a file without `--force`, so refuse a name that is a scenario's, or looks like one."""
    is_the_scenario = isinstance(source, str) and os.path.realpath(source) == os.path.realpath(trace)
    if is_the_scenario or trace.suffix.lower() in (".toml", ".yaml", ".yml"):
        raise ScenarioError(f"--trace {trace}: that is a scenario's name. Try trace.json.")


def _write_trace(path: Path, scenario: "planner.Scenario") -> None:
    from planner.sim.timeline import timeline
    from planner.views.trace import chrome_trace

    trace = chrome_trace(timeline(scenario))
    write_text(path, json.dumps(trace, separators=(",", ":")))
    say(f"Wrote {path}; open it at ui.perfetto.dev.")


def muon(scenario: ScenarioName, settings: SetOption = None, as_json: AsJson = False) -> None:
    """Show the optimizer step in detail.

    Example: planner muon composer-2.5 --set layout.expert_shard=64
    """
    from planner.views.terminal.run import optimizer_screen

    result = planner.simulate(load(scenario, settings))
    tree = {key: value for key, value in result.to_dict().items() if key in MUON_JSON_KEYS}
    answer(as_json, tree, lambda: optimizer_screen(result))


def mesh(
    scenario: Annotated[
        str | None, scenario_argument("A shipped name or a file, whose layout and GPUs the flags override.")
    ] = None,
    settings: SetOption = None,
    cp: Annotated[int | None, typer.Option(help="Context-parallel degree.")] = None,
    ep: Annotated[int | None, typer.Option(help="Expert-parallel degree.")] = None,
    tp: Annotated[int | None, typer.Option(help="Tensor-parallel degree.")] = None,
    pp: Annotated[int | None, typer.Option(help="Pipeline stages.")] = None,
    etp: Annotated[int | None, typer.Option(help="Tensor-parallel degree of the experts.")] = None,
    gpus: Annotated[str | None, typer.Option(metavar="N", help="Draw this many GPUs, not the smallest mesh.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show the smallest mesh and its rank groups.

    A degree is the scenario's, or else 1. A scenario is drawn on its own GPUs, with its shard widths.

    Example: planner mesh --cp 2 --ep 8
    """
    from planner.mesh.shared_vs_independent import both_ways, both_ways_of
    from planner.views.terminal.mesh import mesh_screen

    flags = {"cp": cp, "ep": ep, "tp": tp, "pp": pp, "etp": etp}
    degrees: dict[str, object] = {axis: degree for axis, degree in flags.items() if degree is not None}
    own_kind = None
    if scenario is not None:
        job = _mesh_scenario(scenario, settings, degrees, gpus)
        meshes = both_ways_of(job.layout, job.cluster.gpus)
        own_kind = job.layout.mesh
        _say_if_illegal(job)
    elif settings:
        raise ScenarioError("--set changes a scenario, and none is given. Name one, or use flags such as --ep 8.")
    else:
        meshes = both_ways(degrees, gpus)
    tree = {kind: one.to_dict() for kind, one in meshes.items()}
    answer(as_json, tree, lambda: mesh_screen(meshes, own_kind))


def _mesh_scenario(
    name: str, settings: list[str] | None, degrees: dict[str, object], gpus: str | None
) -> "planner.Scenario":
    """The scenario with the flags over it. Only its mesh has to be legal, so a flag needs no new batch size."""
    from planner.spec.loading.scenario import parse_settings, read_scenario

    from_flags = {f"layout.{axis}": degree for axis, degree in degrees.items()}
    if gpus is not None:
        from_flags["cluster.gpus"] = gpus
    from_settings = parse_settings(settings or ())
    for key in from_flags:
        if key in from_settings:
            raise ScenarioError(f"--{key.partition('.')[2]} and --set both give {key}. Keep one.")
    return read_scenario(name, from_settings | from_flags)


def _say_if_illegal(scenario: "planner.Scenario") -> None:
    from planner.workload.legality import legal_job

    try:
        legal_job(scenario)
    except ScenarioError as error:
        say(f"note: the mesh exists, but the job would not run on it. {error}")
