"""`planner search` on every large measured job, without its layout, set beside the layouts that were published."""

import json
import statistics
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import tomli_w
from measure import CommandCost, run_command, show

import planner
from planner.spec.loading.scenario import changed
from planner.studies.accuracy.data.training_runs import MeasuredRun, read_runs
from planner.studies.search.problem import own_layout_keys

MIN_GPUS = 64
LARGE_GAIN = 0.15
TUNED_RECIPES = ("bridge-", "mcore-recipes-", "modelzoo-")  # how the ids begin of the runs that NVIDIA tuned for speed


class SearchedJob(NamedTuple):
    cost: CommandCost
    gap: float
    run: MeasuredRun
    """Of the job's runs that fit as simulated, the one that simulates fastest. If none fits, the smallest."""
    published: planner.Result
    winner: planner.Result | None
    has_headroom: bool
    """Whether the published layout leaves the headroom that the search asks for."""

    @property
    def gain(self) -> float:
        return 1 - self.winner.step.time_s / self.published.step.time_s if self.winner else -1

    @property
    def main_saving(self) -> str:
        """The part of the step on which the winner saves most."""
        assert self.winner
        before, after = self.published.step.breakdown_s, self.winner.step.breakdown_s
        return max(before, key=lambda part: before[part] - after[part])


def measured_jobs() -> dict[str, list[MeasuredRun]]:
    """The runs that did not run out of memory, by their scenario without its layout, as TOML."""
    jobs = defaultdict(list)
    for run in read_runs():
        if run.scenario.cluster.gpus >= MIN_GPUS and run.measured.fits is not False:
            job = changed(run.scenario, dict.fromkeys(own_layout_keys(run.scenario), "auto"))
            jobs[tomli_w.dumps(job.as_given())].append(run)
    return jobs


def searched(toml: str, runs: list[MeasuredRun]) -> SearchedJob:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "job.toml")
        path.write_text(toml)
        cost, output = run_command("search", str(path), "--json")
    found = json.loads(output)
    winner = planner.simulate(planner.load(found["best"][0]["scenario"])) if found["best"] else None

    def rank(pair: tuple[MeasuredRun, planner.Result]) -> tuple[float, float]:
        return max(found["limit_gib"], pair[1].memory.needed_gib), pair[1].step.time_s

    run, published = min(((run, planner.simulate(run.scenario)) for run in runs), key=rank)
    return SearchedJob(cost, found["gap"], run, published, winner, published.memory.needed_gib <= found["limit_gib"])


def describe(job: SearchedJob) -> str:
    text = f"{job.run.id:<36}{job.cost.time_s:5.1f} s {job.cost.peak_mb:4.0f} MB  gap {job.gap:.1%}  "
    if not job.winner:
        return text + "nothing fits"
    fullness = job.published.memory.needed_gib / job.published.memory.capacity_gib
    text += f"gain {job.gain:6.1%}, most on {job.main_saving}; published: {fullness:.0%} full"
    if measured_s := job.run.measured.step_time_s:
        text += f", simulated {job.published.step.time_s / measured_s - 1:+.0%}"
    return text


def search_measured_jobs() -> None:
    jobs, refused = [], []
    for toml, runs in measured_jobs().items():
        try:
            jobs.append(searched(toml, runs))
        except SystemExit:  # the command has printed its reason
            refused.append(runs[0].id)
        else:
            print(describe(jobs[-1]), flush=True)

    show(f"jobs that the search refuses: {', '.join(refused)}", len(refused), at_most=0)
    times_s = [job.cost.time_s for job in jobs]
    show(f"{len(jobs)} measured jobs: the median search (s)", statistics.median(times_s))
    show("the slowest (s)", max(times_s), at_most=20)
    show("the largest gap (%)", 100 * max(job.gap for job in jobs), at_most=3)
    show("the most memory (MB)", max(job.cost.peak_mb for job in jobs), at_most=500)

    comparable = [job for job in jobs if job.has_headroom]
    tuned = [job for job in comparable if job.run.id.startswith(TUNED_RECIPES)]
    show("published layouts that lack the headroom", len(jobs) - len(comparable))
    show("... of which are quicker than the winner", sum(job.gain < 0 for job in jobs if not job.has_headroom))
    show("of the others, those quicker than the winner", sum(job.gain < -1e-9 for job in comparable), at_most=0)
    show("the median claimed gain over them (%)", 100 * statistics.median(job.gain for job in comparable))
    show(f"... and over NVIDIA's {len(tuned)} tuned recipes (%)", 100 * statistics.median(job.gain for job in tuned))
    savings = Counter(job.main_saving for job in comparable if job.gain > LARGE_GAIN)
    print(f"{savings.total()} gains are over {LARGE_GAIN:.0%}. They save most on:", dict(savings.most_common()))
