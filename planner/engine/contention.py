"""Work whose speed depends on what else is running: transfers share links, and take SMs from kernels."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import simpy

from planner.engine.completion import Completion

Load = tuple[tuple[Hashable, float], ...]
"""For each link, the share of its capacity that a transfer uses when it runs alone."""

LEAST_FREE_SMS = 0.1  # the share that kernels keep, however many transfers run
ROUNDING = 1e-12


def fair_speeds(loads: Sequence[Load]) -> list[float]:
    """Max-min fair speeds, from 0 to 1, by progressive filling.

    Every transfer's use of its busiest link rises at the same rate, until it runs at full speed or a link of its is
    full. `fair_speeds([(("nic", 1.0),), (("nic", 0.25),)])` is `[0.75, 1.0]`.
    """
    demands = [max(share for _, share in load) for load in loads]
    speeds = [1.0] * len(loads)
    spare: dict[Hashable, float] = defaultdict(lambda: 1.0)
    rising = list(range(len(loads)))
    level = 0.0
    while rising:
        fill_rates: dict[Hashable, float] = defaultdict(float)
        for i in rising:
            for link, share in loads[i]:
                fill_rates[link] += share / demands[i]
        until_satisfied = min(demands[i] for i in rising) - level
        until_full = min(spare[link] / rate for link, rate in fill_rates.items())
        rise = min(until_satisfied, until_full)
        level += rise
        for link, rate in fill_rates.items():
            spare[link] -= rise * rate
        for i in rising:
            speeds[i] = 1.0 if level >= demands[i] - ROUNDING else level / demands[i]
        rising = [i for i in rising if speeds[i] < 1 and all(spare[link] > ROUNDING for link, _ in loads[i])]
    return speeds


class Flow(Completion):
    """A running kernel or transfer."""

    def __init__(
        self, env: simpy.Environment, seconds: float, load: Load, sms: float, gpus: Sequence[int], now_s: float
    ) -> None:
        super().__init__(env)
        self.seconds = seconds  # at full speed
        self.load = load
        self.sms = sms
        self.gpus = gpus
        self.began_s = now_s
        # It had `left_s` of work to do at `since_s`, and has run at `speed` from then on.
        self.left_s = seconds
        self.since_s = now_s
        self.speed = 0.0
        self.timer: simpy.Event | None = None


class Contention:
    """All running flows. Whenever a transfer starts or ends, those whose speed changes get a new end time."""

    def __init__(self, env: simpy.Environment) -> None:
        self.env = env
        self.transfers: list[Flow] = []
        self.kernels: dict[int, Flow] = {}  # by GPU
        self.taken_sms: dict[int, float] = defaultdict(float)  # by GPU
        self.resumes_s = 0.0  # the end of the last `pause`
        self._speeds: dict[tuple[Load, ...], list[float]] = {}

    @property
    def now_s(self) -> float:
        clock_s = self.env.now
        return clock_s if clock_s > self.resumes_s else self.resumes_s

    def kernel(self, seconds: float, gpu: int) -> Flow:
        flow = self.kernels[gpu] = Flow(self.env, seconds, (), 0.0, (gpu,), self.now_s)
        self._set_speed(flow, self._free_sms(gpu))
        return flow

    def transfer(self, seconds: float, load: Load, sms: float, gpus: Sequence[int]) -> Flow:
        """Start a transfer that takes the share `sms` of each of `gpus`."""
        flow = Flow(self.env, seconds, load, sms, gpus, self.now_s)
        self._add_transfer(flow)
        if sms:
            self._take_sms(gpus, sms)
        return flow

    def share_left(self, flow: Flow) -> float:
        """The share of a flow's work that remains."""
        if flow.triggered:
            return 0.0
        return (flow.left_s - (self.now_s - flow.since_s) * flow.speed) / flow.seconds

    def pause(self, seconds: float) -> None:
        """Stop every transfer where it is, for a while that does not count as its time."""
        self.resumes_s = self.env.now + seconds
        for flow in self.transfers:
            flow.since_s += seconds
            flow.began_s += seconds
            self._set_speed(flow, flow.speed)

    def _free_sms(self, gpu: int) -> float:
        free = 1 - self.taken_sms[gpu]
        return free if free > LEAST_FREE_SMS else LEAST_FREE_SMS

    def _add_transfer(self, flow: Flow) -> None:
        self.transfers.append(flow)
        if len(self.transfers) == 1:
            self._set_speed(flow, 1.0)
        else:
            self._share_links(self.transfers)

    def _remove_transfer(self, flow: Flow) -> None:
        self.transfers.remove(flow)
        if self.transfers:
            self._share_links(self.transfers)

    def _share_links(self, flows: list[Flow]) -> None:
        """No other transfer may be on a link of these."""
        if len(flows) > 1:
            loads = tuple([flow.load for flow in flows])
            speeds = self._speeds.get(loads)
            if speeds is None:
                speeds = self._speeds[loads] = fair_speeds(loads)
            for flow, speed in zip(flows, speeds, strict=True):
                if speed != flow.speed:
                    self._set_speed(flow, speed)
        elif flows and flows[0].speed != 1:
            self._set_speed(flows[0], 1.0)

    def _take_sms(self, gpus: Sequence[int], sms: float) -> None:
        """A negative share gives SMs back."""
        for gpu in gpus:
            self.taken_sms[gpu] += sms
            if gpu in self.kernels:
                self._set_speed(self.kernels[gpu], self._free_sms(gpu))

    def _set_speed(self, flow: Flow, speed: float) -> None:
        """This is the engine's hottest method, so it compares where `max` would read better."""
        clock_s = self.env.now
        now_s = clock_s if clock_s > self.resumes_s else self.resumes_s
        left_s = flow.left_s - (now_s - flow.since_s) * flow.speed
        flow.left_s = left_s if left_s > 0 else 0.0
        flow.since_s = now_s
        flow.speed = speed
        flow.timer = simpy.Timeout(self.env, now_s - clock_s + flow.left_s / speed, flow)
        flow.timer.callbacks.append(self._finish)

    def _finish(self, timer: simpy.Event) -> None:
        flow: Flow = timer.value  # type: ignore[assignment]
        if flow.timer is not timer:  # its speed changed after this timer was set
            return
        flow.timer = None
        if flow.load:
            self._remove_transfer(flow)
            if flow.sms:
                self._take_sms(flow.gpus, -flow.sms)
        else:
            del self.kernels[flow.gpus[0]]
        flow.announce(self.env.now - flow.began_s)


class ClusterContention(Contention):
    """The same for many ranks, most of whose transfers have no link in common and so cannot slow each other."""

    def __init__(self, env: simpy.Environment) -> None:
        super().__init__(env)
        self._on_link: dict[Hashable, list[Flow]] = defaultdict(list)

    def _add_transfer(self, flow: Flow) -> None:
        self.transfers.append(flow)
        for link, _ in flow.load:
            self._on_link[link].append(flow)
        self._share_links(self._connected_to(flow))

    def _remove_transfer(self, flow: Flow) -> None:
        self.transfers.remove(flow)
        for link, _ in flow.load:
            self._on_link[link].remove(flow)
        self._share_links(self._connected_to(flow)[1:])

    def _connected_to(self, flow: Flow) -> list[Flow]:
        """A transfer, then those that share a link with it, those that share one with them, and so on."""
        found = [flow]
        seen = {flow}
        for one in found:  # which grows on the way
            for link, _ in one.load:
                for other in self._on_link[link]:
                    if other not in seen:
                        seen.add(other)
                        found.append(other)
        return found
