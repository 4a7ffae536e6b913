"""LoRA's targets from the names of modules, and offload from its parts, for any framework."""

from collections.abc import Mapping, Sequence

from planner.spec.loading.profiles import load_model
from planner.spec.scenario import LORA_TARGETS, OFFLOADS
from planner.studies.importing.draft import Draft


def state_lora(draft: Draft, rank: int, modules: Sequence[str], needs: Mapping[str, Sequence[str]]) -> None:
    """`needs` has the framework's names for each of `training.lora_targets`. Any one of them counts for them all."""
    draft.state("training.lora_rank", rank)
    targets = [target for target in LORA_TARGETS if set(needs.get(target, ())) & set(modules)]
    if "model" in draft.keys:
        model = load_model(draft.keys["model"])
        has = {"attention": True, "mlp": model.has_dense_layers or model.shared_ffn > 0, "experts": model.experts > 0}
        targets = [target for target in targets if has[target]]
    if targets:
        draft.state("training.lora_targets", targets)
    else:
        draft.ask("training.lora_targets", "the files adapt no module that the planner knows")
    if others := [name for name in modules if not any(name in names for names in needs.values())]:
        draft.unmodelled.append(f"adapters on {', '.join(others)}")


def note_partial_lora(draft: Draft, modules: Sequence[str], groups: Sequence[Sequence[str]]) -> None:
    """Each of `groups` is a set of modules that the planner adapts together."""
    for group in groups:
        if (missing := [name for name in group if name not in modules]) and len(missing) < len(group):
            draft.unmodelled.append(f"no adapters on {', '.join(missing)}: costed as if they had them")


def state_offload(draft: Draft, shares: Mapping[str, float]) -> None:
    """`shares` are by the words of `training.offload`. A scenario has one share for all, so the first stands."""
    parts = [part for part in OFFLOADS if shares.get(part)]
    if not parts:
        return
    share = shares[parts[0]]
    draft.state("training.offload", parts)
    if share != 1:
        draft.state("training.offload_fraction", share)
    for part in parts:
        if abs(shares[part] - share) > 1e-6:
            draft.unmodelled.append(f"offload of {shares[part]:.0%} of the {part}: costed as {share:.0%}")
