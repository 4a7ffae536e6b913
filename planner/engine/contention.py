"""Work that proceeds at a speed set by whatever else is running: on shared links, and on a GPU's SMs."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import simpy

Load = tuple[tuple[Hashable, float], ...]
"""For each link, the share of its capacity that a transfer uses when it runs alone."""


def fair_speeds(loads: Sequence[Load]) -> list[float]:
    """Max-min fair speeds, from 0 to 1: every transfer's use of its busiest link rises until a link is full.

    `fair_speeds([(("nic", 1.0),), (("nic", 0.25),)])` is `[0.75, 1.0]`.
    """
    tops = [max(share for _, share in load) for load in loads]
    speeds = [1.0] * len(loads)
    room: dict[Hashable, float] = defaultdict(lambda: 1.0)
    rising, level = list(range(len(loads))), 0.0
    while rising:
        pull: dict[Hashable, float] = defaultdict(float)
        for i in rising:
            for link, share in loads[i]:
                pull[link] += share / tops[i]
        step = min(min(tops[i] for i in rising) - level, *(room[link] / rate for link, rate in pull.items()))
        level += step
        for link, rate in pull.items():
            room[link] -= step * rate
        for i in rising:
            speeds[i] = 1.0 if level >= tops[i] - 1e-12 else level / tops[i]
        rising = [i for i in rising if speeds[i] < 1 and all(room[link] > 1e-12 for link, _ in loads[i])]
    return speeds


class Flow(simpy.Event):
    """Running work. It succeeds when it is done, with the seconds that it took."""

    def __init__(self, env: simpy.Environment, seconds: float, load: Load, sms: float, gpus: Sequence[int], now: float):
        super().__init__(env)
        self.seconds, self.load, self.sms, self.gpus = seconds, load, sms, gpus
        self.left, self.speed, self.since, self.began = seconds, 0.0, now, now
        self.timer: simpy.Event | None = None


class Contention:
    """Transfers share links fairly, and each takes its SMs from the kernels on the GPUs that it involves."""

    def __init__(self, env: simpy.Environment) -> None:
        self.env = env
        self.transfers: list[Flow] = []
        self.kernels: dict[int, Flow] = {}
        self.taken: dict[int, float] = defaultdict(float)
        self.resumes = 0.0
        self._speeds: dict[tuple[Load, ...], list[float]] = {}

    @property
    def now(self) -> float:
        return max(self.env.now, self.resumes)

    def kernel(self, seconds: float, gpu: int) -> Flow:
        flow = self.kernels[gpu] = Flow(self.env, seconds, (), 0.0, (gpu,), self.now)
        self._retime(flow, self._free_sms(gpu))
        return flow

    def transfer(self, seconds: float, load: Load, sms: float, gpus: Sequence[int]) -> Flow:
        flow = Flow(self.env, seconds, load, sms, gpus, self.now)
        self.transfers.append(flow)
        self._reshare(flow, sms)
        return flow

    def left(self, flow: Flow) -> float:
        """The share of a flow's work that remains."""
        return 0.0 if flow.triggered else (flow.left - (self.now - flow.since) * flow.speed) / flow.seconds

    def pause(self, seconds: float) -> None:
        """Stop every transfer where it is, for a while that does not count as its time."""
        self.resumes = self.env.now + seconds
        for flow in self.transfers:
            flow.since += seconds
            flow.began += seconds
            self._retime(flow, flow.speed)

    def _free_sms(self, gpu: int) -> float:
        return max(0.1, 1 - self.taken[gpu])

    def _reshare(self, changed: Flow, sms: float) -> None:
        flows = self.transfers
        if len(flows) > 1:
            loads = tuple([flow.load for flow in flows])
            speeds = self._speeds.get(loads) or self._speeds.setdefault(loads, fair_speeds(loads))
            for flow, speed in zip(flows, speeds, strict=True):
                if speed != flow.speed:
                    self._retime(flow, speed)
        elif flows and flows[0].speed != 1:
            self._retime(flows[0], 1.0)
        for gpu in changed.gpus if sms else ():
            self.taken[gpu] += sms
            if gpu in self.kernels:
                self._retime(self.kernels[gpu], self._free_sms(gpu))

    def _retime(self, flow: Flow, speed: float) -> None:
        clock = self.env.now
        now = clock if clock > self.resumes else self.resumes
        left = flow.left - (now - flow.since) * flow.speed
        flow.left, flow.speed, flow.since = left if left > 0 else 0.0, speed, now
        flow.timer = simpy.Timeout(self.env, now - clock + flow.left / speed, flow)
        flow.timer.callbacks.append(self._finish)

    def _finish(self, timer: simpy.Event) -> None:
        flow: Flow = timer.value  # type: ignore[assignment]
        if flow.timer is not timer:  # its speed changed after this timer was set
            return
        flow.timer = None
        if flow.load:
            self.transfers.remove(flow)
            self._reshare(flow, -flow.sms)
        else:
            del self.kernels[flow.gpus[0]]
        flow.succeed(self.env.now - flow.began)
