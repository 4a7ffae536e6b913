"""What a serving answer says about itself: its warnings, its assumptions and its accuracy."""

from collections.abc import Iterator

from planner.spec.inference import Inference
from planner.spec.loading.profiles import shipped_table
from planner.spec.loading.serving import bears_on_serving
from planner.spec.scenario import Scenario
from planner.studies.serving.deployment import Deployment
from planner.studies.serving.instances import cuts_a_block
from planner.studies.serving.operating_point import OperatingPoint
from planner.studies.serving.pricing import FITTED_FILE


def serving_warnings(point: OperatingPoint) -> list[str]:
    deployment = point.deployment
    return [
        *_unused_settings(deployment),
        *_doubtful_settings(point),
        *_doubtful_layout(deployment),
        *deployment.scenario.model.encoder_warnings(),
        *_extrapolation(deployment),
    ]


def measured_rates(settings: Inference) -> list[str]:
    """Which of the two rates are the user's own measurements."""
    measured = []
    if settings.measured_prefill_tokens_per_s_per_gpu is not None:
        measured.append("prefill")
    if settings.measured_decode_tokens_per_s_per_gpu is not None:
        measured.append("decode")
    return measured


def assumed_keys(scenario: Scenario) -> list[str]:
    """The serving keys that the scenario marks as assumed, and the GPU's price unless the scenario gives one."""
    keys = [key for key in scenario.about.assumed if bears_on_serving(key)]
    if scenario.price_is_assumed:
        keys.append("cluster.usd_per_gpu_hour")
    return list(dict.fromkeys(keys))


def accuracy_statement(settings: Inference) -> str:
    """One sentence on the cross-validated error of the rates that are estimated."""
    measured = measured_rates(settings)
    if len(measured) == 2:
        return "Both rates are your own measurements."
    subject = "Estimated rates"
    if measured:
        subject = f"The {measured[0]} rate is your own; estimated rates"
    error = shipped_table(FITTED_FILE)["error"]
    return (
        f"{subject} miss {error['runs']} published serving runs by a median of {error['median']:.0%} and a mean of "
        f"{error['mean']:.0%}, each run predicted with constants fitted without its publisher."
    )


def _unused_settings(deployment: Deployment) -> Iterator[str]:
    settings = deployment.settings
    instances = (deployment.prefill.instance, deployment.decode.instance)
    dispatches_tokens = any(instance.ep > 1 and instance.dp > 1 for instance in instances)
    if settings.expert_precision and not deployment.scenario.model.experts:
        yield "inference.expert_precision has no effect: the model has no experts."
    if settings.ep_overlap is not None and not dispatches_tokens:
        yield "inference.ep_overlap has no effect: no token travels to its experts unless ep > 1 and gpus > tp."
    if settings.trims_windows is not None and not deployment.scenario.model.window:
        yield "inference.trims_windows has no effect: the model has no sliding window."
    if settings.mixed_steps is not None and not deployment.colocated:
        yield "inference.mixed_steps has no effect: separate pools share no step."
    if settings.batch and settings.min_tokens_per_s_per_user:
        yield "inference.min_tokens_per_s_per_user does not choose the batch, since inference.batch is given."
    if settings.list_usd_per_million_cached is not None and not settings.prefix_cache_hits:
        yield "inference.list_usd_per_million_cached has no effect without inference.prefix_cache_hits."


def _doubtful_settings(point: OperatingPoint) -> Iterator[str]:
    settings = point.deployment.settings
    model = point.deployment.scenario.model
    if point.misses_floor:
        yield (
            f"The floor of {settings.min_tokens_per_s_per_user:g} tokens/s per user is missed: "
            f"a batch of {point.batch:,} gives {point.served_tokens_per_s_per_user:.3g}. "
            "Try speculative decoding, or more TP: --search tries every instance."
        )
    if settings.measured_decode_tokens_per_s_per_gpu and not settings.batch:
        yield "Tokens/s per user needs the batch at which the decode rate was measured: set inference.batch."

    request_tokens = settings.input_len + settings.output_len
    if 0 < model.context_len < request_tokens:
        yield f"A request has {request_tokens:,} tokens, and {model.name} was made for {model.context_len:,}."

    no_cache_discount = settings.list_usd_per_million_input and settings.list_usd_per_million_cached is None
    if settings.prefix_cache_hits and no_cache_discount:
        yield "Cache hits are billed at the full input price. inference.list_usd_per_million_cached sets a discount."


def _doubtful_layout(deployment: Deployment) -> Iterator[str]:
    scenario = deployment.scenario
    instance = deployment.decode.instance
    if instance.tp > scenario.system.gpus_per_domain:
        yield (
            f"TP = {instance.tp} reaches beyond an {scenario.system.scale_up_name} domain. "
            "Pipeline stages would do better, and are not modelled."
        )
    if cuts_a_block(scenario.model, instance, deployment.precisions.experts):
        width = scenario.model.expert_ffn
        fault = "gives unequal shards" if width % instance.etp else "splits its FP8 blocks"
        yield (
            f"Cutting an expert's width of {width:,} {instance.etp} ways {fault}, which engines refuse. "
            "Raise inference.ep."
        )
    if not scenario.model.experts and instance.dp > 1:
        yield (
            f"With tp = {instance.tp}, the {instance.gpus} GPUs are {instance.dp} copies of the model "
            "that share nothing."
        )


def _extrapolation(deployment: Deployment) -> Iterator[str]:
    scenario = deployment.scenario
    if len(measured_rates(scenario.inference)) == 2:
        return
    features = list(_unvalidated_features(scenario))
    most_gpus = max(deployment.prefill.instance.gpus, deployment.decode.instance.gpus)
    if scenario.system.network != "infiniband" and most_gpus > scenario.system.gpus_per_domain:
        features.append(f"a network of the kind {scenario.system.network}")
    if any(pool.instance.dp > 1 and pool.instance.etp > 1 for pool in (deployment.prefill, deployment.decode)):
        features.append("experts that are cut beside data-parallel attention")
    if features:
        yield f"No published serving run has {', or '.join(features)}, so expect a larger error."


def _unvalidated_features(scenario: Scenario) -> Iterator[str]:
    """What the scenario has, and none of the runs that the constants were fitted to."""
    model = scenario.model
    seen = shipped_table(FITTED_FILE)["seen"]
    if scenario.system.like not in seen["systems"]:
        yield scenario.system.like.upper() or "this system"
    for name in model.layer_kinds:
        if name not in seen["layers"]:
            yield f"{name} layers"
    if scenario.inference.input_len > 2 * seen["longest_decoded"]:
        yield f"decoding beyond {seen['longest_decoded']:,} tokens"
