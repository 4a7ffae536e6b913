"""LoRA on the small MoE, in plain PyTorch: y = W·x + B·A·x, with W frozen."""

import torch
from oracle_model import Moe
from torch import nn
from torch.nn.functional import silu


class Adapted(nn.Module):
    def __init__(self, base, rank):
        super().__init__()
        self.base = base
        self.a, self.b = nn.Linear(base.in_features, rank, bias=False), nn.Linear(rank, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


class AdaptedExperts(nn.Module):
    """Each expert has its own adapters."""

    def __init__(self, base, rank):
        super().__init__()
        for name, stacked in base.named_parameters():
            experts, out, inner = stacked.shape
            setattr(self, name, stacked)
            setattr(self, f"{name}_a", nn.Parameter(torch.randn(experts, rank, inner)))
            setattr(self, f"{name}_b", nn.Parameter(torch.randn(experts, out, rank)))

    def project(self, name, x):
        weight, a, b = (getattr(self, name + suffix) for suffix in ("", "_a", "_b"))
        return x @ weight.mT + x @ a.mT @ b.mT

    def forward(self, x):
        return self.project("down", silu(self.project("gate", x)) * self.project("up", x))


def with_adapters(model, scenario):
    training = scenario.training
    if not training.lora_rank:
        return model
    model.requires_grad_(False).to({"bf16": torch.bfloat16, "fp32": torch.float32}[training.frozen_dtype])
    # As fine-tuning libraries do, so that a checkpoint's input has a gradient.
    model.embedding.register_forward_hook(lambda _, __, output: output.requires_grad_())
    for layer in model.layers:
        is_moe = isinstance(layer.mlp, Moe)
        modules = {"attention": layer.attention, "mlp": layer.mlp.shared if is_moe else layer.mlp}
        for module in [modules[target] for target in training.lora_targets if target in modules]:
            for name, child in list(module.named_children()):
                if isinstance(child, nn.Linear):
                    setattr(module, name, Adapted(child, training.lora_rank))
        if is_moe and "experts" in training.lora_targets:
            layer.mlp.experts = AdaptedExperts(layer.mlp.experts, training.lora_rank)
    return model
