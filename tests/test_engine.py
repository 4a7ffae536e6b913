"""The engine on its own: streams, and the choice of short runs to extrapolate from."""

from collections import defaultdict

import pytest
import simpy

from planner.engine.rank import Rank, Task
from planner.engine.steady_state import PipelineOutcome, extrapolated


def test_a_rank_that_a_stream_wakes_can_launch_on_that_stream_at_once():
    env = simpy.Environment()
    rank = Rank(env)
    send = Task("send", "pp", 2.0, load=(("nic", 1.0),))

    def program():
        yield from rank.wait(rank.launch("side", send), "pp")
        first = rank.launch("side", send)
        rank.launch("side", send, after=first)
        yield from rank.wait(first, "pp")
        yield from rank.wait(rank.launch("side", send), "pp")

    env.run(env.process(program()))
    assert (env.now, rank.tally[send], rank.tally["busy", "send"]) == (8, 4, 8)


def two_stages(step_s, runs):
    """Stages that work 1 s and 2 s on a microbatch, and are idle for the rest of `step_s(microbatches)`."""

    def simulate(microbatches):
        runs.append(microbatches)
        seconds = step_s(microbatches)
        tallies = [defaultdict(float, {("time", "bubble"): seconds - work_s * microbatches}) for work_s in (1, 2)]
        return PipelineOutcome(seconds, tallies, [])

    return simulate


def test_a_pipeline_that_settles_one_period_late_takes_one_more_run():
    runs = []
    simulate = two_stages(lambda count: {8: 27}.get(count, 10 + 2 * count), runs)
    assert extrapolated(simulate, count=400, least=8, period=4).seconds == pytest.approx(810)
    assert runs == [8, 12, 16]


def test_that_run_is_not_enough_while_no_stage_sets_the_pace():
    runs = []
    simulate = two_stages(lambda count: {8: 27, 12: 33.9}.get(count, 10 + 2 * count), runs)
    assert extrapolated(simulate, count=400, least=8, period=4).seconds == pytest.approx(810)
    assert runs == [8, 12, 16, 20]
