"""The two promises to users, against each release that is recorded in `tests/releases`.

1. A program written against a release keeps working: every name in the release's lists still exists.
2. What users stored with a release opens whole: every stored value arrives.

No predicted figure is compared, since later releases correct those.
"""

import csv
import json
import re
import shutil
import tomllib
from functools import cache
from pathlib import Path
from urllib.parse import parse_qsl

import pytest
from releases import interface
from releases.interface import leaves, run_command

import planner
from planner.spec.loading.scenario import phases_of

FOLDER = Path(__file__).with_name("releases")
RELEASES = sorted(path.parent for path in FOLDER.glob("*/stored"))
CHECKED_WITH_THE_ACCURACY = "shipped-validation-keys"  # it needs every run predicted, which test_accuracy.py does
SUFFIXES = {"": 1, "k": 2**10, "B": 10**9, "T": 10**12}


@pytest.fixture(autouse=True)
def in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path):
    """Copies the files that one release stored into the working folder."""
    shutil.copytree(request.param / "stored", tmp_path, dirs_exist_ok=True)


def test_the_first_release_is_recorded():
    assert "08a2825" in [folder.name for folder in RELEASES]


@cache
def current_list(name):
    return interface.LISTS[name]()


def recorded_lists():
    for path in sorted(FOLDER.glob("*/lists/*.json")):
        if path.stem != CHECKED_WITH_THE_ACCURACY:
            yield pytest.param(path, id=f"{path.parents[1].name}-{path.stem}")


@pytest.mark.parametrize("path", list(recorded_lists()))
def test_every_released_name_still_exists(path):
    released = json.loads(path.read_text())
    assert released and interface.missing_names(released, current_list(path.stem)) == []


def read(name):
    text = Path(name).read_text()
    if name.endswith(".toml"):
        return tomllib.loads(text)
    return json.loads(text)


def as_number(value):
    """The number that a stored text such as "100B" or "256k" stands for. Any other value is returned as it is."""
    match = isinstance(value, str) and re.fullmatch(r"(\d+)([kBT]?)", value)
    if match:
        return int(match[1]) * SUFFIXES[match[2]]
    return value


def lost_values(stored, arrived):
    """Each value of the tables `stored` that is absent from `arrived`, or differs there, by its dotted key."""
    arrived = dict(leaves(arrived))
    lost = {}
    for key, value in leaves(stored):
        if key not in arrived or arrived[key] not in (value, as_number(value)):
            lost[key] = (value, arrived.get(key, "absent"))
    return lost


def settings_in_force(scenario):
    """The values that the simulator reads, under a file's keys.

    `Scenario.to_dict` would prove less: it copies some tables from the input, whether or not they were understood.
    """
    sections = ["about", "training", "layout", "optimizer", "search", "failures", "checkpoints", "inference", "rl"]
    tables = {name: getattr(scenario, name) for name in sections}
    settings = {name: table.model_dump(mode="json") for name, table in tables.items() if table is not None}
    settings["format"] = scenario.to_dict()["format"]
    settings["model"] = scenario.model.name
    settings["cluster"] = scenario.system.model_dump(mode="json") | scenario.cluster.model_dump(mode="json")
    settings["stack"] = scenario.stack.model_dump(mode="json") | {"name": scenario.to_dict()["stack"]["name"]}
    return settings


@pytest.mark.parametrize("name", ["starter.toml", "winner.toml", "echoed-scenario.json"])
def test_a_stored_scenario_opens_whole(release, name):
    stored = read(name)
    scenario = planner.load(name)
    settings = settings_in_force(scenario)
    for axis, values in settings["search"].items():
        if isinstance(values, list) and len(values) == 1:  # a pinned axis is read as a list of one value
            settings["search"][axis] = values[0]
    assert lost_values(stored, settings) == {}
    assert planner.simulate(scenario).step.time_s > 0


def test_a_stored_programme_opens_whole(release):
    stored = read("echoed-programme.json")
    stored_phases = {phase.pop("name"): phase for phase in stored.pop("phase")}
    scenario = planner.load("echoed-programme.json")
    assert lost_values(stored, settings_in_force(scenario)) == {}

    phases = phases_of(scenario)
    assert list(phases) == list(stored_phases)
    for name, stored_phase in stored_phases.items():
        settings = settings_in_force(phases[name])
        for label, keys in stored_phase.pop("about").items():  # a phase adds to the base's lists
            assert set(keys) <= set(settings["about"][label])
        assert lost_values(stored_phase, settings) == {}


def test_a_stored_serving_scenario_opens_whole(release):
    serving = planner.inference("echoed-serving.json")
    assert lost_values(read("echoed-serving.json"), serving.scenario) == {}


def test_a_stored_profile_opens_whole(release):
    stored = read("profile.toml")
    bases = {"cluster.system": stored["system"].pop("base"), "stack.name": stored["stack"].pop("base")}
    calibrated = planner.load(interface.JOB, dict.fromkeys(bases, "profile.toml"))
    shipped = planner.load(interface.JOB, bases)
    for table in ("system", "stack"):
        expected = dict(leaves(getattr(shipped, table).model_dump(mode="json"))) | dict(leaves(stored[table]))
        assert stored[table] and lost_values(expected, getattr(calibrated, table).model_dump(mode="json")) == {}
    assert planner.simulate(calibrated).step.time_s > 0


def assert_sweep_opens_whole(name, stored):
    opened = json.loads(run_command(f"sweep {name} --json -o rows.csv"))
    stored_rows = stored.pop("rows")
    assert lost_values(stored, opened) == {}
    csv_rows = csv.DictReader(Path("rows.csv").read_text().splitlines())
    for stored_row, row, csv_row in zip(stored_rows, opened["rows"], csv_rows, strict=True):
        assert lost_values(stored_row, row) == {}
        if stored_row["result"]:
            assert float(csv_row["time_s"]) == pytest.approx(stored_row["result"]["step"]["time_s"])
    assert run_command(f"sweep {name} --report rows.html") and Path("rows.html").exists()


def test_a_stored_sweep_opens_whole(release):
    assert_sweep_opens_whole("sweep.json", read("sweep.json"))


def test_an_interrupted_sweep_opens_whole(release):
    header, *rows = (json.loads(line) for line in Path("sweep.partial").read_text().splitlines())
    for row in rows:
        del row["number"]
    assert rows
    assert_sweep_opens_whole("sweep.partial", header | {"rows": rows})


def test_a_stored_dashboard_address_opens_whole(release):
    from planner.views.dashboard.state import State

    address = Path("address.txt").read_text().strip()
    stored = dict(parse_qsl(address.removeprefix("?")))
    state = State.parse(address)
    assert (state.scenario, state.view, state.baseline) == (stored["scenario"], stored["view"], stored["baseline"])

    response = interface.dashboard_app().test_client().get(f"/download/scenario{address}")
    assert response.status_code == 200
    scenario = tomllib.loads(response.text)
    _, system = json.loads(stored.pop("upload.system"))
    assert scenario["cluster"]["system"] == system.pop("base")
    assert lost_values(system, scenario["cluster"]) == {}
    changes = {key: value for key, value in stored.items() if "." in key}
    assert changes and lost_values(changes, scenario) == {}
