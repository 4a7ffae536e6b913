"""Settings that are not what the user meant: those that may have failed in silence, and those known to differ."""

from collections.abc import Sequence
from dataclasses import dataclass

from planner.files.errors import shown
from planner.files.tree import flattened
from planner.sim.result import Result
from planner.sim.simulate import simulate
from planner.spec.scenario import Scenario
from planner.studies.diagnosis.result import Cause, Effect, RunGap
from planner.studies.diagnosis.suspects import Suspect
from planner.studies.step.advice_result import Changes
from planner.studies.step.settings import differing_keys, step_settings

MIN_LOSS = 0.02  # of throughput: a difference that costs less is only noted
CHOSEN = ("training.", "layout.", "optimizer.", "stack.", "cluster.gpus")
KEYS_IN_WORDS = 4


@dataclass
class WrongSetting(Suspect):
    """`key` is really `value`. `sign` is what would show that."""

    key: str
    value: object
    meaning: str
    sign: str
    cause = "settings"
    prior = 0.015  # assumed

    def __post_init__(self) -> None:
        self.check = f"Read the arguments that the log prints, or a trace: {self.sign}."
        self.fix = f"Make the launch script's setting for {self.key} take effect."

    def changes(self, healthy: Result, size: float) -> Changes:
        table, name = self.key.split(".")
        if getattr(getattr(healthy.scenario, table), name) == self.value:
            return {}
        return {self.key: self.value}

    def words(self, healthy: Result, size: float) -> str:
        return self.meaning


def setting_suspects(arguments_are_logged: bool) -> list[Suspect]:
    """If a log gave the arguments, only what a framework can fall back on without changing them is in doubt."""
    fallbacks: list[Suspect] = [
        WrongSetting("stack.attention", "unfused", "attention is not fused", "it would have softmax kernels"),
        WrongSetting("stack.attention", "flash2", "attention runs on FlashAttention 2", "see its kernels' names"),
        WrongSetting("stack.compile", False, "the model is not compiled", "it would have no Triton kernels"),
        WrongSetting("stack.dp_overlap", False, "gradients and weights move unoverlapped", "NCCL would run alone"),
        WrongSetting("stack.tp_overlap", False, "TP's collectives are not overlapped", "NCCL would run alone"),
        WrongSetting("stack.ep_overlap", False, "EP's all-to-all is not overlapped", "dispatch would run alone"),
    ]
    if arguments_are_logged:
        return fallbacks
    return [
        *fallbacks,
        WrongSetting("training.recompute", "full", "every layer is recomputed", "forward kernels would run twice"),
        WrongSetting("training.precision", "bf16", "the GEMMs run in BF16", "it would have no FP8 kernels"),
        WrongSetting("stack.cuda_graphs", "none", "CUDA graphs are off", "it would have no graph launches"),
        WrongSetting("stack.fused_moe", False, "the experts are not fused", "each would have its own kernels"),
        WrongSetting("stack.dispatcher", "all-to-all", "tokens go by NCCL's all-to-all", "it would have SendRecv"),
    ]


def unintended(meant: Scenario, runs: Sequence[RunGap], notes: list[str]) -> list[Cause]:
    """How the run that is most like the job as it was `meant` differs from it: a cause if that costs speed."""
    run = min(runs, key=lambda run: len(differing_keys(meant, run.result.scenario)))
    ran = run.result.scenario
    ours, theirs = step_settings(meant), step_settings(ran)
    if (meant.model.hidden, meant.model.layers) != (ran.model.hidden, ran.model.layers):
        notes.append(f"No run is of {meant.model.name}, so the intended settings were not compared.")
        return []
    written = flattened(meant.written) | flattened(ran.written)  # the others only follow from these
    keys = [key for key in differing_keys(meant, ran) if key in written and key.startswith(CHOSEN)]
    if not keys:
        return []

    phrases = [f"{key} is {shown(theirs[key])}, not {shown(ours[key])}" for key in keys[:KEYS_IN_WORDS]]
    if len(keys) > KEYS_IN_WORDS:
        phrases.append(f"{len(keys) - KEYS_IN_WORDS} more differ")
    size = "; ".join(phrases)
    gain = simulate(meant).step.tokens_per_s_per_gpu / run.result.step.tokens_per_s_per_gpu - 1
    if gain < MIN_LOSS:
        notes.append(f"{run.id} did not run as intended, which costs it little or no speed: {size}.")
        return []
    changes = {key: "auto" if theirs[key] is None else theirs[key] for key in keys}
    check = f"None is needed: {run.id} states these settings. Its prediction already has them."
    effects = [Effect(run.id, changes, run.predicted_s)]
    fix = "Launch with the intended settings."
    return [Cause("settings", 1.0, size, changes, check, fix, gain, run.id, effects, is_stated=True)]
