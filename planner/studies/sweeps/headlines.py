"""The headline figures and the warnings of each question's answer, read from its plain values."""

from planner.files.tree import Tree
from planner.studies.common import metrics
from planner.studies.sweeps.questions import Of

MILLION = 1e6
# A plan that never finishes has none of those that depend on its length.
PLAN_TOTALS = (
    "gpus",
    "days_ideal",
    "days_p10",
    "days_p50",
    "days_p90",
    "days_low",
    "days_high",
    "goodput",
    "stops",
    "gpu_hours",
    "cost_usd",
    "cost_p90_usd",
    "cost_low_usd",
    "cost_high_usd",
    "energy_mwh",
    "peak_power_kw",
)
RL_SPLIT = ("step_s", "trainer_gpus", "rollout_gpus", "staleness_mean")
SERVING_RATES = (
    "gpus",
    "batch",
    "served_tokens_per_s_per_user",
    "prefill_tokens_per_s_per_gpu",
    "decode_tokens_per_s_per_gpu",
    "total_tokens_per_s_per_gpu",
    "first_token_s",
)
SERVING_COSTS = (
    "usd_per_million_input",
    "usd_per_million_output",
    "usd_per_request",
    "margin",
    "margin_low",
    "margin_high",
)
NAMES: dict[Of, tuple[str, ...]] = {
    "run": metrics.NAMES,
    "plan": (*PLAN_TOTALS, *(f"rl_{name}" for name in RL_SPLIT)),
    "inference": (
        *SERVING_RATES,
        "needed_gib",
        "capacity_gib",
        "usd_per_million_tokens",
        "usd_per_million_tokens_low",
        "usd_per_million_tokens_high",
        *SERVING_COSTS,
    ),
}
# By question, the figure by which answers are ranked, and the two ends of its 80% interval.
COST: dict[Of, tuple[str, str, str]] = {
    "plan": ("cost_usd", "cost_low_usd", "cost_high_usd"),
    "inference": ("usd_per_million_tokens", "usd_per_million_tokens_low", "usd_per_million_tokens_high"),
}


def figures(of: Of, answer: Tree) -> dict[str, float]:
    """Those of `NAMES` that the answer has."""
    if of == "run":
        return metrics.headline_metrics(answer)
    found = _plan_figures(answer) if of == "plan" else _serving_figures(answer)
    return {name: value for name, value in found.items() if value is not None}


def _plan_figures(plan: Tree) -> Tree:
    """The figures of RL are those of the first phase that has it."""
    found = {name: plan[name] for name in PLAN_TOTALS}
    if rl := next((phase["rl"] for phase in plan["phases"] if "rl" in phase), None):
        found |= {f"rl_{name}": rl[name] for name in RL_SPLIT}
    return found


def _serving_figures(serving: Tree) -> Tree:
    """A million tokens are input and output together, in the request's proportions."""
    settings = serving["scenario"]["inference"]
    usd_per_million = MILLION * serving["cost"]["usd_per_request"] / (settings["input_len"] + settings["output_len"])
    rate = serving["total_tokens_per_s_per_gpu"]
    return {
        **{name: serving[name] for name in SERVING_RATES},
        "needed_gib": serving["decode"]["needed_gib"],
        "capacity_gib": serving["decode"]["capacity_gib"],
        "usd_per_million_tokens": usd_per_million,
        "usd_per_million_tokens_low": usd_per_million * rate / serving["total_high_tokens_per_s_per_gpu"],
        "usd_per_million_tokens_high": usd_per_million * rate / serving["total_low_tokens_per_s_per_gpu"],
        **{name: serving["cost"][name] for name in SERVING_COSTS},
    }


def ratios(found: dict[str, float], baseline: dict[str, float]) -> dict[str, float]:
    """Each figure over the baseline's, where the baseline has it and it is not zero."""
    return {name: value / baseline[name] for name, value in found.items() if baseline.get(name)}


def obstacle(of: Of, answer: Tree) -> str | None:
    """In a few words, why the answer is not feasible. Such an answer never wins."""
    if not answer["fits"]:
        return "does not fit"
    if of == "plan" and not answer["finishes"]:
        return "never finishes"
    if of == "inference":
        floor = answer["scenario"]["inference"].get("min_tokens_per_s_per_user", 0)
        if answer["served_tokens_per_s_per_user"] < floor:
            return "misses the speed floor"
    return None


def warnings(of: Of, answer: Tree) -> list[str]:
    """A plan's include those of its phases, each with the phase's name if there are several."""
    found = list(answer["warnings"])
    if of == "plan":
        for phase in answer["phases"]:
            prefix = f"{phase['name']}: " if len(answer["phases"]) > 1 else ""
            found += [prefix + warning for warning in phase["warnings"]]
    return found


def prices(of: Of, answer: Tree) -> list[float]:
    """Of a GPU-hour: one for each phase of a plan."""
    if of == "inference":
        return [answer["cost"]["usd_per_gpu_hour"]]
    steps = [phase["result"] for phase in answer["phases"]] if of == "plan" else [answer]
    return [step["scenario"]["cluster"]["usd_per_gpu_hour"] for step in steps]


def is_whole(of: Of, answer: Tree) -> bool:
    """Whether a stored plan or serving answer has everything that a sweep shows. It may also raise if not."""
    found = figures(of, answer)
    return (
        isinstance(answer["fits"], bool)
        and isinstance(answer["scenario"], dict)
        and all(isinstance(value, int | float) for value in (*found.values(), *prices(of, answer)))
        and all(isinstance(warning, str) for warning in warnings(of, answer))
        and (obstacle(of, answer) is not None or all(name in found for name in COST[of]))
        and (of != "plan" or ("days_p50" in found) == ("cost_usd" in found))
        and (of != "inference" or bool(deployment_text(answer)))
    )


def deployment_text(serving: Tree) -> str:
    """Such as "8 GPUs, tp=2 ep=8; prefill apart on 4 GPUs, tp=1 ep=4"."""

    def instance(pool: Tree) -> str:
        degrees = f"tp={pool['tp']}" + (f" ep={pool['ep']}" if pool["ep"] > 1 else "")
        if pool["etp"] not in (1, pool["tp"]):
            degrees += f" etp={pool['etp']}"
        return f"{pool['gpus']:,} GPU{'s' * (pool['gpus'] > 1)}, {degrees}"

    if serving["scenario"]["inference"]["pools"] == "together":
        return instance(serving["decode"])
    return f"{instance(serving['decode'])}; prefill apart on {instance(serving['prefill'])}"
