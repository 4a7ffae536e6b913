"""The one place that decides whether a scenario is legal, and fills in the defaults that depend on it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from planner.files.errors import ScenarioError, either, nearest, refuse
from planner.mesh.mesh import Mesh, check_gpus, min_gpus
from planner.mesh.schedules import schedule_of
from planner.mesh.schedules.base import Schedule
from planner.mesh.stages import check_pipeline
from planner.spec.loading.origins import placed
from planner.spec.scenario import MAX_GPUS, Scenario
from planner.spec.values import divisors

MAX_MICROBATCHES = 2**20
MAX_UNFOLDED_GPUS = 256
MOST_TRIED = 64  # GPU counts on each side of an illegal one, in search of a suggestion


@dataclass(frozen=True)
class Job:
    """A legal scenario with every default filled in, and its mesh."""

    scenario: Scenario
    mesh: Mesh
    microbatches: int

    @property
    def schedule(self) -> Schedule:
        return schedule_of(self.scenario.layout)

    @property
    def flush(self) -> int:
        """The microbatches in one run of the pipeline's schedule."""
        return self.scenario.layout.microbatches_per_flush or self.microbatches


def legal_job(scenario: Scenario) -> Job:
    """The job for a scenario, or a `ScenarioError` that names the first rule it breaks."""
    try:
        return _job(scenario)
    except ScenarioError as error:
        raise placed(error, scenario.origins) from None


def _job(scenario: Scenario) -> Job:
    _check_model(scenario)
    check_hardware(scenario)
    _check_training(scenario)
    check_gpus(scenario.layout, scenario.cluster.gpus, _workable_counts(scenario))
    mesh = Mesh.build(scenario.layout, scenario.cluster.gpus)
    microbatches = _microbatches(scenario, mesh.size("dp"))
    layout, optimizer = scenario.layout, scenario.optimizer
    defaults = {
        "dense_shard": mesh.size("dense_shard"),
        "expert_shard": mesh.size("expert_shard"),
        "expert_split": usual_split(scenario, mesh),
        "reshard_after_forward": layout.pp == 1,
    }
    unset = {key: value for key, value in defaults.items() if getattr(layout, key) is None}
    layout = layout.model_copy(update=unset | check_pipeline(scenario, microbatches))
    distribution = optimizer.distribution or ("all-to-all" if layout.sharding == "fsdp" else "owner")
    optimizer = optimizer.model_copy(update={"distribution": distribution})
    simulation = scenario.simulation.model_copy(update={"unfolded": _unfolded(scenario)})
    return Job(replace(scenario, layout=layout, optimizer=optimizer, simulation=simulation), mesh, microbatches)


def usual_split(scenario: Scenario, mesh: Mesh) -> str:
    """FSDP cuts between experts while there are enough of them to go round."""
    return "experts" if scenario.layout.ep * mesh.size("expert_shard") <= scenario.model.experts else "rows"


def _workable_counts(scenario: Scenario) -> Iterator[int]:
    """The nearest GPU counts, below and above, at which the rest of the scenario is legal as it stands."""
    layout, given, least = scenario.layout, scenario.cluster.gpus, min_gpus(scenario.layout)
    counts = [layout.tp * layout.cp * layout.pp * dp for dp in divisors(scenario.training.global_batch)]
    counts = [gpus for gpus in counts if gpus % least == 0 and gpus <= MAX_GPUS]
    for side in ([gpus for gpus in reversed(counts) if gpus < given], [gpus for gpus in counts if gpus > given]):
        for gpus in side[:MOST_TRIED]:
            with suppress(ScenarioError):
                _job(replace(scenario, cluster=scenario.cluster.model_copy(update={"gpus": gpus})))
                yield gpus
                break


def _unfolded(scenario: Scenario) -> bool:
    """Any what-if about single ranks asks for every rank to be simulated."""
    simulation, gpus, model = scenario.simulation, scenario.cluster.gpus, scenario.model
    asked = [key for key, value in simulation if value and key != "unfolded"]
    if asked and simulation.unfolded is False:
        raise refuse("simulation.unfolded", False, f"simulation.{asked[0]} needs every rank simulated", ["true"])
    for key in ("slow_gpus", "slow_nics", "slow_nvlinks"):
        if max(getattr(simulation, key), default=0) >= gpus:
            raise refuse(f"simulation.{key}", getattr(simulation, key), f"ranks are numbered 0 to {gpus - 1}")
    most = model.experts / model.top_k if model.experts else 1
    if simulation.hot_expert and (scenario.layout.ep == 1 or simulation.hot_expert > most):
        rule = f"needs layout.ep above 1, and an expert can get at most {most:g} times the mean"
        raise refuse("simulation.hot_expert", simulation.hot_expert, rule)
    if (asked or simulation.unfolded) and gpus > MAX_UNFOLDED_GPUS:
        rule = f"simulating every rank, as simulation.{[*asked, 'unfolded'][0]} asks, stops at {MAX_UNFOLDED_GPUS} GPUs"
        raise refuse("cluster.gpus", gpus, rule)
    return bool(asked or simulation.unfolded)


def _check_model(scenario: Scenario) -> None:
    model, layout = scenario.model, scenario.layout
    for key in ("ep", "etp"):
        if not model.experts and getattr(layout, key) > 1:
            raise refuse(f"layout.{key}", getattr(layout, key), f"{model.name} has no experts", [1])
    for key, degree, what, count in (
        ("ep", layout.ep, "experts", model.experts),
        ("tp", layout.tp, "heads", model.heads),
    ):
        if count % degree:
            rule = f"must divide the model's {count} {what}"
            raise refuse(f"layout.{key}", degree, rule, nearest(degree, divisors(count)))


def check_hardware(scenario: Scenario) -> None:
    training, system, stack, name = scenario.training, scenario.system, scenario.stack, scenario.cluster.system
    if training.precision not in system.precisions:
        raise refuse("training.precision", training.precision, f"{name} does not have it", system.precisions)
    if training.expert_forward_precision not in (None, *system.precisions):
        rule = f"{name} does not have it"
        raise refuse("training.expert_forward_precision", training.expert_forward_precision, rule, ['"auto"'])
    kernels = [*system.curves.attention_kernels, "unfused"]
    if stack.attention not in kernels:
        raise refuse("stack.attention", stack.attention, f"it does not run on {name}", kernels)
    if stack.fp8_attention and "fp8-gqa-forward" not in system.curves.attention:
        raise refuse("stack.fp8_attention", True, f"{name} has no FP8 attention", ["false"])
    if stack.fp8_attention and stack.attention not in ("cudnn", "flash3"):
        raise refuse("stack.fp8_attention", True, "needs stack.attention = cudnn or flash3", ["false"])
    if stack.gather_dtype == "fp8" and training.precision in ("bf16", "fp16"):
        rule = f"weights gathered in FP8 cannot feed training.precision = {training.precision}"
        raise refuse("stack.gather_dtype", "fp8", rule, ["bf16"])


def _check_training(scenario: Scenario) -> None:
    training, layout, model = scenario.training, scenario.layout, scenario.model
    if layout.cp > 1 and training.seq_len % (2 * layout.cp):
        step = 2 * layout.cp
        lengths = nearest(
            training.seq_len, (n * step for n in (training.seq_len // step or 1, training.seq_len // step + 1))
        )
        degrees = nearest(layout.cp, [1, *(d // 2 for d in divisors(training.seq_len) if d % 2 == 0)])
        rule = f"2·cp = {step} must divide training.seq_len = {training.seq_len}"
        raise refuse("layout.cp", layout.cp, rule, [f"cp = {either(degrees)}, or seq_len = {either(lengths)}"])
    if training.recompute_layers is not None and training.recompute != "full":
        rule = 'needs training.recompute = "full"'
        raise refuse("training.recompute_layers", training.recompute_layers, rule, ['"auto"'])
    if (training.recompute_layers or 0) > model.layers:
        rule = f"the model has {model.layers} layers"
        raise refuse("training.recompute_layers", training.recompute_layers, rule, [model.layers])
    most = most_skew(scenario)
    if isinstance(training.routing, float) and training.routing > most:
        rule = f"with ep = {layout.ep}, one rank can get at most {most:g} times the mean"
        raise refuse("training.routing", training.routing, rule, [f"{most:g}"])


def most_skew(scenario: Scenario) -> float:
    """The busiest EP rank's load over the mean when every token sends it all that it can."""
    model = scenario.model
    return min(scenario.layout.ep, model.experts / model.top_k) if model.experts else 1.0


def _microbatches(scenario: Scenario, dp: int) -> int:
    batch, micro = scenario.training.global_batch, scenario.training.micro_batch
    step = dp * micro
    if batch % step:
        options = [either(nearest(batch, (batch // step * step or step, batch // step * step + step)))]
        if batch % dp == 0:
            options.append(f"training.micro_batch = {either(nearest(micro, divisors(batch // dp)))}")
        rule = f"must be a multiple of dp·micro_batch = {dp}·{micro} = {step}"
        raise refuse("training.global_batch", batch, rule, [", or ".join(options)])
    if batch // step > MAX_MICROBATCHES:
        rule = f"it makes {batch // step:,} microbatches, and the limit is {MAX_MICROBATCHES:,}"
        raise refuse("training.global_batch", batch, rule, [step * MAX_MICROBATCHES])
    return batch // step
