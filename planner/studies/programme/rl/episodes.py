"""The shape of RL episodes: what each turn reads and writes, and how long it then waits for its environment."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import ndtr, ndtri  # the standard normal's distribution function, and its inverse

from planner.files.errors import refuse
from planner.spec.programme import Rl
from planner.spec.scenario import Scenario

# From the coding-agent traces of the vLLM blog (2026-05-06).
PROMPT_SHARE = 12 / 80  # the first turn's context over the last turn's
WAIT_P99_OVER_MEDIAN = 81 / 5.2  # of the wait for the environment

Z_99 = 2.3263  # the standard normal's 99th percentile
MAX_STRETCH = 30.0  # in log: outputs this much longer than asked for are all cut

Array = NDArray[np.float64]


class Turn(NamedTuple):
    context: float  # tokens that it reads
    computed: float  # those of them that are not yet in the prefix cache
    output: float
    wait_s: float  # for the environment, afterwards


@dataclass(frozen=True)
class Episodes:
    """A sample of episodes: the fields of `Turn`, with a row for each episode and a column for each turn.

    The turns that an episode loses when it is cut are all zeros.
    """

    context: Array
    computed: Array
    output: Array
    wait_s: Array

    def __len__(self) -> int:
        return len(self.output)

    def turns(self, index: int) -> list[Turn]:
        columns = (self.context, self.computed, self.output, self.wait_s)
        turns = map(Turn._make, zip(*(column[index].tolist() for column in columns), strict=True))
        return [turn for turn in turns if turn.output]

    @property
    def lengths(self) -> Array:
        """The tokens of each episode, when it ends."""
        return np.asarray((self.context + self.output).max(axis=1))

    @property
    def mean_output(self) -> float:
        return float(self.output.sum()) / len(self)

    @property
    def mean_computed(self) -> float:
        return float(self.computed.sum()) / len(self)

    @property
    def mean_wait_s(self) -> float:
        return float(self.wait_s.sum()) / len(self)

    @property
    def decode_context(self) -> float:
        """The mean context of a generated token."""
        return float(np.average(self.context + self.output / 2, weights=self.output))

    def in_rounds(self, rounds: int) -> Self:
        """The same episodes in at most this many turns, each of which does the work of several in a row."""
        turns = self.output.shape[1]
        if turns <= rounds:
            return self
        starts = np.arange(rounds) * turns // rounds
        midway = self.output * (self.context + self.output / 2)
        computed, output, wait_s, midway = (
            np.add.reduceat(column, starts, axis=1) for column in (self.computed, self.output, self.wait_s, midway)
        )
        context = midway / np.where(output > 0, output, 1) - output / 2  # so that a token's mean context is kept
        return type(self)(context, computed, output, wait_s)


def context_lengths(rl: Rl, seq_len: int) -> list[float]:
    """The tokens that each turn reads. They grow evenly from the prompt, until the last answer fills the sequence."""
    first = prompt_tokens(rl, seq_len)
    last = seq_len - rl.output_tokens
    later_turns = max(1, rl.turns - 1)
    return [last - (last - first) * turns_left / later_turns for turns_left in reversed(range(rl.turns))]


def wait_p99_s(rl: Rl) -> float:
    """The 99th percentile of the wait for the environment after a turn."""
    if rl.turn_p99_s is None:
        return rl.turn_median_s * WAIT_P99_OVER_MEDIAN
    return rl.turn_p99_s


def _input_tokens(rl: Rl, seq_len: int) -> int:
    """The tokens of an episode that the model does not write: the prompt, and the environment's replies."""
    return seq_len - rl.turns * rl.output_tokens


def prompt_tokens(rl: Rl, seq_len: int) -> int:
    """What the first turn reads. Raises if the prompt and the answers do not fit in one sequence."""
    room = _input_tokens(rl, seq_len)
    if room < 1:
        rule = f"with rl.turns = {rl.turns}, the answers leave no room for a prompt in training.seq_len = {seq_len}"
        longest_answer = (seq_len - 1) // rl.turns
        suggestions = [longest_answer] if longest_answer else []
        raise refuse("rl.output_tokens", rl.output_tokens, rule, suggestions)
    if rl.prompt_tokens is None:
        return min(room, max(1, round(PROMPT_SHARE * seq_len)))
    if rl.prompt_tokens > room:
        rule = f"with {rl.turns} turns of rl.output_tokens, it is longer than training.seq_len = {seq_len}"
        raise refuse("rl.prompt_tokens", rl.prompt_tokens, rule, [room])
    return rl.prompt_tokens


def draw_episodes(rl: Rl, seq_len: int, count: int) -> Episodes:
    """A seeded sample, whose mean output and mean wait are exactly those of the settings."""
    rng = np.random.default_rng(rl.seed)
    shape = (count, rl.turns)
    contexts = np.array(context_lengths(rl, seq_len))
    inputs = np.diff(contexts, prepend=-rl.output_tokens) - rl.output_tokens
    inputs = np.maximum(inputs, 0)
    if rl.turns == 1 and rl.output_sigma:  # otherwise the prompt is all that the answer leaves
        inputs[0] = prompt_tokens(rl, seq_len)

    wait_sigma = math.log(wait_p99_s(rl) / rl.turn_median_s) / Z_99 if rl.turn_median_s else 0.0
    wait_s = rl.turn_median_s * math.exp(wait_sigma**2 / 2) * _log_normal(rng, wait_sigma, shape)
    uncut = rl.output_tokens * _log_normal(rng, rl.output_sigma, shape)

    def cut(stretch: float) -> tuple[Array, Array]:
        """The contexts and the outputs, with outputs longer by `stretch` in log, and cut at the sequence's end."""
        output = uncut * math.exp(stretch)
        context = np.cumsum(inputs + output, axis=1) - output
        context[:, 0] = inputs[0]  # free of the rounding of a huge output
        return context, np.clip(seq_len - context, 0, output)

    def excess(stretch: float) -> float:
        return float(cut(stretch)[1].sum()) / (count * rl.turns * rl.output_tokens) - 1

    stretch = 0.0
    if rl.output_sigma and excess(0.0) < 0:
        stretch = brentq(excess, 0, MAX_STRETCH, xtol=1e-4) if excess(MAX_STRETCH) > 0 else MAX_STRETCH
    context, output = cut(stretch)
    taken = output > 0
    return Episodes(context * taken, inputs * taken, output, wait_s * taken)


def _log_normal(rng: np.random.Generator, sigma: float, shape: tuple[int, int]) -> Array:
    """Log-normal draws with a mean of 1, by stratified sampling: the means of equally likely strata, shuffled.

    So a long tail weighs what it should even in a small sample.
    """
    if not sigma:
        return np.ones(shape)
    strata = math.prod(shape)
    edges = ndtri(np.linspace(0, 1, strata + 1))
    return rng.permutation(strata * np.diff(ndtr(edges - sigma))).reshape(shape)


def mean_turn(episodes: Episodes, rl: Rl) -> dict[str, float]:
    """The mean turn as a request of `[inference]`.

    Each token of an episode is computed once, so all else that a turn reads is a hit in the prefix cache.
    """
    tokens_read = float(episodes.context.sum()) / len(episodes)
    return {
        "input_len": max(1, round(tokens_read / rl.turns)),
        "output_len": rl.output_tokens,
        "prefix_cache_hits": max(0.0, 1 - episodes.mean_computed / tokens_read),
    }


def rollout_scenario(scenario: Scenario, request: dict[str, float]) -> Scenario:
    """The scenario with this request, except where `[inference]` says otherwise."""
    defaults = {key: value for key, value in request.items() if key not in scenario.written["inference"]}
    return replace(scenario, inference=scenario.inference.model_copy(update=defaults))


def as_served(episodes: Episodes, request: dict[str, float], served: Scenario) -> Episodes:
    """The episodes scaled from their mean turn, `request`, to the one that `[inference]` puts in its place."""
    settings = served.inference
    own = settings.model_copy(update=request)
    return Episodes(
        context=episodes.context * (settings.input_len / own.input_len),
        computed=episodes.computed * (settings.computed_len / own.computed_len),
        output=episodes.output * (settings.output_len / own.output_len),
        wait_s=episodes.wait_s,
    )
