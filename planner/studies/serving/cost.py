"""What serving costs: for a request and for a million tokens, and the margin against a list price."""

from dataclasses import replace

from planner.files.errors import refuse
from planner.spec.inference import Inference
from planner.spec.scenario import Scenario
from planner.studies.serving.operating_point import OperatingPoint
from planner.studies.serving.result import Cost

MILLION = 1e6
HOUR_S = 3600


def check_list_prices(settings: Inference) -> None:
    """Raise if the scenario gives a list price, and lacks that of input or of output."""
    prices = {
        "inference.list_usd_per_million_input": settings.list_usd_per_million_input,
        "inference.list_usd_per_million_output": settings.list_usd_per_million_output,
        "inference.list_usd_per_million_cached": settings.list_usd_per_million_cached,
    }
    given = [key for key, price in prices.items() if price is not None]
    if not given:
        return
    for required in ("inference.list_usd_per_million_input", "inference.list_usd_per_million_output"):
        if required not in given:
            raise refuse(given[0], prices[given[0]], f"needs {required} too")


def cost_usd(scenario: Scenario, gpu_s: float) -> float:
    """The cost of `gpu_s` busy GPU-seconds, with their share of the idle time that is paid for."""
    paid_gpu_s = gpu_s / scenario.inference.utilisation
    return paid_gpu_s * scenario.system.usd_per_gpu_hour / HOUR_S


def output_usd(point: OperatingPoint) -> float:
    """The cost of a million output tokens."""
    return cost_usd(point.deployment.scenario, MILLION / point.decode_rate)


def serving_cost(point: OperatingPoint, *, slow: OperatingPoint, fast: OperatingPoint) -> Cost:
    """The cost at `point`. `slow` and `fast` are the ends of the estimate's 80% interval, and give the margin's."""
    scenario = point.deployment.scenario
    settings = scenario.inference
    request_usd = cost_usd(scenario, point.request_gpu_s)
    cost = Cost(
        usd_per_gpu_hour=scenario.system.usd_per_gpu_hour,
        usd_per_million_input=cost_usd(scenario, point.prefill_gpu_s) / settings.input_len * MILLION,
        usd_per_million_output=output_usd(point),
        usd_per_request=request_usd,
    )

    input_price = _blended_input_price(settings)
    output_price = settings.list_usd_per_million_output
    if input_price is None or output_price is None:
        return cost
    revenue_usd = (input_price * settings.input_len + output_price * settings.output_len) / MILLION
    cost = replace(
        cost,
        list_usd_per_million_input=input_price,
        list_usd_per_million_output=output_price,
        list_usd_per_request=revenue_usd,
    )
    if not revenue_usd:
        return cost

    def margin(at: OperatingPoint) -> float:
        return 1 - cost_usd(scenario, at.request_gpu_s) / revenue_usd

    return replace(
        cost,
        margin=margin(point),
        margin_low=margin(slow),
        margin_high=margin(fast),
        break_even_utilisation=settings.utilisation * request_usd / revenue_usd,
    )


def _blended_input_price(settings: Inference) -> float | None:
    """The list price of a million input tokens, as the mean over cache hits and misses."""
    uncached = settings.list_usd_per_million_input
    cached = settings.list_usd_per_million_cached
    if uncached is None or cached is None:
        return uncached
    return uncached + (cached - uncached) * settings.prefix_cache_hits
