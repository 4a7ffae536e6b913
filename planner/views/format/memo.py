"""A decision in sentences, for whoever signs the order: the answer, what to know first, and what it turns on."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from planner.studies.decision.result import GRAVE, OWN_CODE, SERVING, Candidate, Decision, TurningPoint
from planner.studies.programme.result import Phase, Plan
from planner.views.format.costs import share, usd
from planner.views.format.leads import chance, change
from planner.views.format.phrases import price
from planner.views.format.settings import key_names, value_text
from planner.views.format.text import PlainRows, count, figure, plural

QUALITY = "Only costs are compared. Nothing here says which candidate would make the better model."
FEW_RUNS = 10  # published runs with one of the winner's features
WORTH_A_MENTION = 0.05  # as a share of the bill
METHOD = {
    "Intervals": "80%, from the planner's errors on published runs. They take the sizes and the prices as given, and "
    "are extrapolated for what is unmeasured.",
    "Costs": "GPU time, with failures, checkpoints and spare nodes. People, data, trial runs and RL's environments "
    "are not counted.",
    "Layouts": f"Each is the fastest that its export target runs as it is. On {OWN_CODE}, your team supplies the model "
    "and its kernels.",
}
RL_METHOD = (
    "The trainer's layout is searched for at one size, and then resized to balance the rollouts. Beside phases, "
    "rollouts read only their own phase's inference keys. RL's errors are taken as independent between candidates."
)
# What a varied key is called, and how its value is put.
ASSUMPTIONS = {
    "stack.tuning.sparse_attention_efficiency": ("the sparse attention kernel", "at {:.0%} of its published speed"),
    "stack.tuning.scan_efficiency": ("the linear attention kernels", "at {:.0%} of their published speed"),
    "stack.tuning.attention_efficiency": ("the dense attention kernel", "at {:.0%} of its benchmarked speed"),
    "stack.tuning.expert_efficiency": ("the experts' kernels", "at {:.0%} of their benchmarked speed"),
    "stack.tuning.routing_spread": ("the experts' uneven load", "at a spread of {:g}"),
    "cluster.nic_gbps": ("the network", "at {:,.0f} Gb/s a GPU"),
    "inference.min_tokens_per_s_per_user": ("the speed floor", "at {:g} tokens/s for each user"),
}


def listed(names: Iterable[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last


def span(low: float | None, high: float | None, money: bool = False) -> str:
    text = usd if money else figure
    return f"{text(low)} to {text(high)}" if low is not None and high is not None else ""


def duration(days: float) -> str:
    return f"{figure(days)} days" if days >= 1 else f"{figure(24 * days)} hours"


def active_params(candidate: Candidate) -> int:
    assert candidate.training
    return candidate.training.plan.phases[0].result.model.active_params


def length(tokens: int) -> str:
    return f"{tokens // 1024}k" if tokens % 1024 == 0 else f"{tokens:,}"


def first_plan(decision: Decision) -> Plan:
    """That of the cheapest candidate, if there is one."""
    return next(one.training.plan for one in decision.candidates if one.training)


def phase_size(phase: Phase) -> str:
    """Such as "2.00T tokens at 32k on 512 B300"."""
    work = f"{phase.rl.episodes:,} episodes of up to" if phase.rl else f"{count(phase.tokens)} tokens at"
    gpus = f"{phase.gpus:,} × {phase.scenario.cluster.system_name}"
    return f"{work} {length(phase.scenario.training.seq_len)} on {gpus}"


def programme_text(decision: Decision) -> str:
    """Where the candidates differ in their work, their GPUs or their prices, it is that of the first, and says so."""
    texts = {one.name: _programme(one.training.plan) for one in decision.candidates if one.training}
    name, text = next(iter(texts.items()))
    return f"The programme: {text}" if len(set(texts.values())) == 1 else f"The programmes differ. For {name}: {text}"


def _programme(plan: Plan) -> str:
    phases = "; ".join(f"{phase.name}, {phase_size(phase)}" for phase in plan.phases)
    return f"{phases}. At {listed(dict.fromkeys(price(phase.scenario) for phase in plan.phases))}."


def verdict(decision: Decision) -> str:
    if not (best := decision.cheapest) or not best.training:
        return "No candidate can be trained on these GPUs."
    plan = best.training.plan
    text = (
        f"{best.name} is the cheapest to train: {usd(plan.cost_usd or 0)} and {figure(plan.days_p50 or 0)} days "
        f"(80% interval {span(plan.cost_low_usd, plan.cost_high_usd, money=True)})."
    )
    if len(decision.trainable) == 1:
        return f"{text} No other candidate can be trained on these GPUs."
    second = decision.trainable[1]
    text += f" {second.name} is next, at {usd((second.cost_usd or 0) - (best.cost_usd or 0))} more"
    if second.lead:
        text += f" ({change(second.lead.ratio)}), with a chance of {chance(second.lead.chance_faster)} of costing less"
    if close := decision.within_doubt:
        return f"{text}. The planner cannot tell {best.name} from {listed(one.name for one in close)}."
    return f"{text}. The lead is beyond the planner's own error."


def cheapest_on_stock(decision: Decision) -> Candidate | None:
    """The cheapest candidate for which a framework that users can install has a layout."""
    return next((one for one in decision.trainable if one.training and one.training.stock_frameworks), None)


def key_points(decision: Decision) -> PlainRows:
    """What follows the verdict, on the screen and at the top of the report."""
    rows = [("Quality", QUALITY)]
    if best := decision.cheapest:
        if (
            all(active_params(best) < active_params(other) for other in decision.trainable[1:])
            and decision.trainable[1:]
        ):
            rows = [("Quality", f"{QUALITY} The cheapest is also the one with the fewest active parameters.")]
        rows += [
            *_order(decision, best),
            *_risks(decision, best),
            *_serving(decision, best),
            *_turns(decision),
            *_behind(decision),
        ]
    for one in decision.candidates:
        if one.cost_usd is None:
            reason = one.caveats[0] if one.caveats else None
            rows.append(
                (
                    "Ruled out",
                    f"{one.name}, {reason.kind} in {listed(reason.where)}: {reason.text}" if reason else one.name,
                )
            )
    return rows


def _order(decision: Decision, best: Candidate) -> Iterator[tuple[str, str]]:
    assert best.training
    plan = best.training.plan
    stretches = [
        f"{gpus:,} × {system} for {duration(sum(phase.days_p50 or 0 for phase in phases))}"
        for (gpus, system), phases in groupby(plan.phases, lambda one: (one.gpus, one.scenario.cluster.system_name))
    ]
    text = f"For {best.name}: {', then '.join(stretches)}. It takes {span(plan.days_low, plan.days_high)} days in all."
    if prices := decision.prices_usd_per_gpu_hour:
        hours = plan.gpu_hours or 0.0
        text += (
            f" At ${prices[0]:.2f} to ${prices[1]:.2f} a GPU-hour the estimate becomes "
            f"{span(prices[0] * hours, prices[1] * hours, money=True)}, and the ranking stays."
        )
    yield "The order", text


def grave_caveats(candidate: Candidate) -> Iterator[tuple[str, str]]:
    """By kind, the texts, each after the places for which it holds."""
    for kind, caveats in groupby((one for one in candidate.caveats if one.kind in GRAVE), lambda one: one.kind):
        texts: dict[tuple[str, ...], list[str]] = {}
        for one in caveats:
            texts.setdefault(one.where, []).append(one.text)
        yield kind, " ".join(f"In {listed(where)}: {' '.join(found)}" for where, found in texts.items())


def _risks(decision: Decision, best: Candidate) -> Iterator[tuple[str, str]]:
    """The winner's grave caveats, each kind under its own label."""
    assert best.training
    for kind, text in grave_caveats(best):
        yield kind.capitalize(), f"{best.name}. {text}"
    thin = {one.what: one for phase in best.training.plan.phases for one in phase.result.evidence.thin}
    if scarce := [one for one in thin.values() if one.runs <= FEW_RUNS]:
        counts = listed(f"{plural(one.runs, 'run')} with {one.what} (missed by {one.error:.0%})" for one in scarce)
        yield "Thinly measured", f"{best.name}. The planner has been checked against only {counts}."
    if best.training.stock_frameworks and all(one.target == OWN_CODE for one in best.training.layouts.values()):
        found = best.training.frameworks
        ratios = {to: (found[to].step_s or 0) / (found[OWN_CODE].step_s or 1) for to in best.training.stock_frameworks}
        steps = listed(f"by {change(ratio)} on {to}" for to, ratio in ratios.items())
        yield "Software", f"The figures are for your own PyTorch code. The main phase's step changes {steps}."
    if not best.training.stock_frameworks and (stock := cheapest_on_stock(decision)) and stock.training:
        extra = usd((stock.cost_usd or 0) - (best.cost_usd or 0))
        yield (
            "Off the shelf",
            f"The cheapest that {' or '.join(stock.training.stock_frameworks)} runs is {stock.name}, at {extra} more.",
        )
    if rl := next((phase.rl for phase in best.training.plan.phases if phase.rl), None):
        yield "RL", rl.accuracy


def _serving(decision: Decision, best: Candidate) -> Iterator[tuple[str, str]]:
    leader = decision.cheapest_to_serve
    if leader is None:
        yield "Serving", "No candidate that can be trained has a deployment that fits and keeps to the speed floor."
        return
    text = f"{leader.name} is {'also ' * (leader is best)}the cheapest to serve: {served_text(leader)}."
    if close := decision.close_to_serve:
        text += f" The planner cannot tell it from {listed(one.name for one in close)}."
    if leader.has("on a cliff"):
        text += " Its cost sits on a cliff."
    if leader is not best and best.usd_per_million_tokens is not None:
        text += f" {best.name}: {served_text(best)}."
    yield "Serving", " ".join([text, *_losses(decision)])


def _losses(decision: Decision) -> Iterator[str]:
    """Who costs more than the list price, and who of those would not at a lower speed floor."""
    served = {one.name: one.service for one in decision.trainable if one.service and not one.service.obstacle}
    losing = {name: service for name, service in served.items() if (service.serving.cost.margin or 0) < 0}
    if losing:
        yield f"{listed(losing)} would cost more than the list price."
    for name, service in losing.items():
        list_usd = service.list_usd_per_million_tokens or 0.0
        for floor, cost in service.at_floors.items():
            if cost is not None and cost < list_usd:
                yield f"With a floor of {floor:g} tokens/s, {name} would not: it then costs {usd(cost)}."


def served_text(candidate: Candidate) -> str:
    assert candidate.service
    figures = candidate.service.figures
    text = f"{usd(figures['usd_per_million_tokens'])} a million tokens"
    if "margin" in figures:
        ends = f"{share(figures['margin_low'])} to {share(figures['margin_high'])}"
        text += f", a margin of {share(figures['margin'])} on the list price ({ends})"
    return text


def _turns(decision: Decision) -> Iterator[tuple[str, str]]:
    sentences = [f"With {condition(point)}, {outcome(point)}." for point in decision.turning_points if point.reverses]
    for payback in decision.paybacks[:1]:
        sentences.append(f"After {count(payback.tokens)} served tokens, {payback.name} is the cheaper in all.")
    if sentences:
        yield "It turns on", " ".join(sentences)
    reversing = {point.key for point in decision.turning_points if point.reverses}
    if steady := dict.fromkeys(subject(point) for point in decision.turning_points if point.key not in reversing):
        yield "The choice", f"holds whichever of these is varied alone: {listed(steady)}."
    best = decision.trainable[0]
    assumed = [one for one in decision.turning_points if one.part == "training" and one.key in ASSUMPTIONS]
    if worst := max(assumed, key=lambda point: point.costs_usd[best.name] or 0.0, default=None):
        ratio = (worst.costs_usd[best.name] or 0.0) / (best.cost_usd or 1.0)
        if ratio > 1 + WORTH_A_MENTION:
            yield (
                "The bill",
                f"rises most with {condition(worst)}: to {usd(worst.costs_usd[best.name] or 0)} ({change(ratio)}), "
                "in the same layouts.",
            )


def _behind(decision: Decision) -> Iterator[tuple[str, str]]:
    """For a reader who rules the cheapest out on quality."""
    if len(decision.trainable) < 3:
        return
    best, second, *others = decision.trainable
    text = f"If {best.name} is not good enough, {second.name} is the cheapest"
    if close := decision.close_to_second:
        text += f", but the planner cannot tell it from {listed(one.name for one in close)}"
    text += "."
    for point in decision.turning_points:
        costs = {one.name: cost for one in (second, *others) if (cost := point.costs_usd[one.name]) is not None}
        if point.part == "training" and costs and (name := min(costs, key=costs.__getitem__)) != second.name:
            text += f" With {condition(point)}, it is {name}."
    yield "Next best", text


def subject(point: TurningPoint) -> str:
    if point.key.startswith("phase."):
        return f"the size of the {point.key.removeprefix('phase.')} phase"
    return ASSUMPTIONS[point.key][0]


def condition(point: TurningPoint) -> str:
    """To follow "With"."""
    if point.key.startswith("phase."):
        return f"the {point.key.removeprefix('phase.')} phase at {point.value:.3g} times its size"
    name, value = ASSUMPTIONS[point.key]
    return f"{name} {value.format(point.value)}"


def outcome(point: TurningPoint) -> str:
    verb = "serve" if point.part == SERVING else "train"
    return f"{point.winner} is the cheapest to {verb}" if point.winner else f"no candidate is feasible to {verb}"


def method_rows(decision: Decision) -> PlainRows:
    """How the figures were made, and how far to trust them."""
    rows = list(METHOD.items())
    if any(phase.rl for phase in first_plan(decision).phases):
        rows.append(("RL", RL_METHOD))
    if service := next((one.service for one in decision.candidates if one.service), None):
        rows.append(("Serving", service.serving.accuracy))
    rows += [("Note", note) for note in decision.notes]
    return [*rows, ("Assumed", ", ".join(key_names(decision.assumed)))] if decision.assumed else rows


def requests_text(decision: Decision) -> str:
    """What is served, and for what price."""
    service = next((one.service for one in decision.candidates if one.service), None)
    if service is None:
        return ""
    settings, cost = service.serving.settings, service.serving.cost
    text = f"Requests of {settings['input_len']:,} input tokens"
    if settings["prefix_cache_hits"]:
        text += f", {settings['prefix_cache_hits']:.0%} of them cached,"
    text += f" and {settings['output_len']:,} output tokens"
    if floor := settings.get("min_tokens_per_s_per_user"):
        text += f", at {value_text(floor)} tokens/s or more for each user"
    text += f". GPUs are busy {settings['utilisation']:.0%} of the time."
    if cost.list_usd_per_million_input is None or cost.list_usd_per_million_output is None:
        return f"{text} No list price is given, so there is no margin."
    return (
        f"{text} The list price of a million tokens is {usd(cost.list_usd_per_million_input)} for input, after any "
        f"discount for the cache, and {usd(cost.list_usd_per_million_output)} for output."
    )
