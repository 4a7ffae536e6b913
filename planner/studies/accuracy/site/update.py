"""What a user's step times say of their site, and the constants that follow."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from planner.studies.accuracy.fit.curves import rounded
from planner.studies.accuracy.fit.parameters import Constant
from planner.studies.accuracy.result import SiteFactor
from planner.studies.accuracy.site.factors import FACTORS, scaled_values
from planner.studies.accuracy.site.posterior import Observation, draws, log_posterior, shipped_prior

DRAWS = 2**17  # many runs leave only a small share of them with any weight
# A factor is learnt if its interval is down to the first of these shares of the prior's, and partly at the second.
LEARNT, PARTLY_LEARNT = 0.65, 0.9
MOVED = 0.2  # or if it has moved by this share of the prior's interval


class SiteUpdate(NamedTuple):
    """`log_factors` has only those that some run depends on, and `values` the old and new value of their constants."""

    factors: list[SiteFactor]
    log_factors: dict[str, float]
    values: dict[Constant, tuple[float, float]]


def update(observations: Sequence[Observation]) -> SiteUpdate:
    """Each factor takes the mean of its posterior, in log."""
    points, prior = draws(DRAWS), shipped_prior()
    before, after = points.log_prior(prior), log_posterior(points, prior, observations)
    site = SiteUpdate([], {}, {})
    for name, mean in zip(FACTORS, points.mean(after).tolist(), strict=True):
        prior_interval = points.interval(before, name)
        informing = [seen.prediction.run.scenario for seen in observations if name in seen.response]
        if not informing:
            site.factors.append(_site_factor(name, 0.0, prior_interval, prior_interval))
            continue
        site.factors.append(_site_factor(name, mean, points.interval(after, name), prior_interval))
        site.log_factors[name] = mean
        for scenario in informing:
            for constant, value in scaled_values(scenario, {name: mean}).items():
                site.values.setdefault(constant, (constant.value(scenario), value))
    return site


def _site_factor(name: str, mean: float, interval: tuple[float, float], prior: tuple[float, float]) -> SiteFactor:
    width, prior_width = interval[1] - interval[0], prior[1] - prior[0]
    learnt = "no"
    if width <= LEARNT * prior_width:
        learnt = "yes"
    elif width <= PARTLY_LEARNT * prior_width or abs(mean) >= MOVED * prior_width:
        learnt = "partly"
    factor, low, high, prior_low, prior_high = (rounded(math.exp(each)) for each in (mean, *interval, *prior))
    return SiteFactor(name, factor, low, high, prior_low, prior_high, learnt, FACTORS[name].needs)
