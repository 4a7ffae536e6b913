"""The engine on its own: streams, shared links, and the choice of short runs to extrapolate from."""

from collections import defaultdict

import pytest
import simpy
from hypothesis import given
from hypothesis import strategies as st

from planner.engine.contention import ClusterContention, Contention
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


def end_times_s(kind, transfers):
    env = simpy.Environment()
    contention = kind(env)

    def transfer(start_s, seconds, shares):
        yield env.timeout(start_s)
        yield contention.transfer(seconds, tuple(shares.items()), sms=0, gpus=[0])
        return env.now

    processes = [env.process(transfer(*one)) for one in transfers]
    env.run()
    return [process.value for process in processes]


def test_a_transfer_speeds_up_when_its_neighbour_is_slowed_on_another_link():
    neighbour, others = (0, 10, {"a": 1.0, "b": 1.0}), [(1, 10, {"b": 1.0})] * 3
    # It does half a second's work in the first second, and has three quarters of its link from then on.
    assert end_times_s(ClusterContention, [(0, 2, {"a": 1.0}), neighbour, *others])[0] == pytest.approx(3)


link_shares = st.dictionaries(st.integers(0, 5), st.sampled_from([0.2, 0.7, 1.0]), min_size=1, max_size=3)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(1, 5), link_shares), max_size=8))
def test_sharing_links_among_connected_transfers_is_sharing_them_among_all(transfers):
    assert end_times_s(ClusterContention, transfers) == pytest.approx(end_times_s(Contention, transfers), rel=1e-9)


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
