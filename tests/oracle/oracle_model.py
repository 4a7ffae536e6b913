"""A small MoE in plain PyTorch. It reads sizes from a model table and takes no formula from the planner.

It has no causal mask and no rotary embedding, since neither changes a shape, a collective or a matmul.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import silu
from torch.utils.checkpoint import checkpoint


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, group):
        ctx.group, received = group, rows.new_empty(rows.shape)
        dist.all_to_all_single(received, rows.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx, grad):
        return AllToAll.apply(grad, ctx.group), None


class GatherSequence(torch.autograd.Function):
    """From (batch, local tokens, width) to (batch, tokens, width)."""

    @staticmethod
    def forward(ctx, part, group):
        ctx.group, part = group, part.transpose(0, 1).contiguous()
        whole = part.new_empty(len(part) * group.size(), *part.shape[1:])
        dist.all_gather_single(whole, part, group=group)
        return whole.transpose(0, 1)

    @staticmethod
    def backward(ctx, grad):
        whole = grad.transpose(0, 1).contiguous()
        part = whole.new_empty(len(whole) // ctx.group.size(), *whole.shape[1:])
        dist.reduce_scatter_single(part, whole, group=ctx.group)
        return part.transpose(0, 1), None


def linear(inner, out, heads=1):
    """`heads` marks the blocks of rows that per-head Muon takes one at a time."""
    layer = nn.Linear(inner, out, bias=False)
    layer.heads = heads
    return layer


class Attention(nn.Module):
    def __init__(self, m, fused):
        super().__init__()
        self.m, self.fused, self.cp_group = m, fused, None

    def gathered(self, x):
        return GatherSequence.apply(x, self.cp_group) if self.cp_group else x

    def forward(self, x):
        q, k, v = (part.transpose(1, 2) for part in self.project(x))
        if self.fused:  # a GPU kernel, which fake tensors can trace on a CPU
            mixed = torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, None, True, is_causal=True)[0]
        else:
            mixed = (q @ k.mT).softmax(-1) @ v
        return self.out(mixed.transpose(1, 2).flatten(2))


class GroupedAttention(Attention):
    def __init__(self, m, fused):
        super().__init__(m, fused)
        self.q = linear(m.hidden, m.heads * m.head_dim, m.heads)
        self.k = linear(m.hidden, m.kv_heads * m.head_dim, m.kv_heads)
        self.v = linear(m.hidden, m.kv_heads * m.head_dim, m.kv_heads)
        self.out = linear(m.heads * m.head_dim, m.hidden)

    def project(self, x):
        m = self.m
        own = torch.cat([self.k(x), self.v(x)], -1)
        kv = self.gathered(own).unflatten(-1, (-1, m.head_dim))

        def gather_again(_):  # as Transformer Engine does, which saves only a rank's own keys and values
            self.gathered(own.detach())

        kv.register_hook(gather_again)
        k, v = kv.repeat_interleave(m.heads // m.kv_heads, 2).chunk(2, 2)
        return self.q(x).unflatten(-1, (m.heads, -1)), k, v


class LatentAttention(Attention):
    """Under CP the latents are gathered, and every rank expands them all."""

    def __init__(self, m, fused):
        super().__init__(m, fused)
        self.q_down, self.q_norm = linear(m.hidden, m.q_rank), nn.RMSNorm(m.q_rank)
        self.q = linear(m.q_rank, m.heads * (m.head_dim + m.rope_dim), m.heads)
        self.kv_down, self.kv_norm = linear(m.hidden, m.kv_rank + m.rope_dim), nn.RMSNorm(m.kv_rank)
        self.kv_up = linear(m.kv_rank, m.heads * (m.head_dim + m.v_head_dim), m.heads)
        self.out = linear(m.heads * m.v_head_dim, m.hidden)

    def project(self, x):
        m = self.m
        latent, rotary = self.gathered(self.kv_down(x)).split([m.kv_rank, m.rope_dim], -1)
        k, v = self.kv_up(self.kv_norm(latent)).unflatten(-1, (m.heads, -1)).split([m.head_dim, m.v_head_dim], -1)
        k = torch.cat([k, rotary[:, :, None].expand(-1, -1, m.heads, -1)], -1)
        return self.q(self.q_norm(self.q_down(x))).unflatten(-1, (m.heads, -1)), k, v


class Mlp(nn.Module):
    def __init__(self, hidden, width):
        super().__init__()
        self.gate, self.up, self.down = linear(hidden, width), linear(hidden, width), linear(width, hidden)

    def forward(self, x):
        return self.down(silu(self.gate(x)) * self.up(x))


class Experts(nn.Module):
    """Stacked as (experts, out, in)."""

    def __init__(self, m):
        super().__init__()
        self.gate = nn.Parameter(torch.randn(m.experts, m.expert_ffn, m.hidden))
        self.up = nn.Parameter(torch.randn(m.experts, m.expert_ffn, m.hidden))
        self.down = nn.Parameter(torch.randn(m.experts, m.hidden, m.expert_ffn))

    def forward(self, x):
        return (silu(x @ self.gate.mT) * (x @ self.up.mT)) @ self.down.mT


class Moe(nn.Module):
    """Tokens are dealt to the experts in turn, so routing is exactly balanced."""

    def __init__(self, m):
        super().__init__()
        self.m, self.ep_group = m, None
        self.router, self.shared, self.experts = linear(m.hidden, m.experts), Mlp(m.hidden, m.shared_ffn), Experts(m)

    def exchanged(self, rows):
        return AllToAll.apply(rows, self.ep_group) if self.ep_group else rows

    def forward(self, x):
        m, tokens, ep = self.m, x.flatten(0, 1), self.ep_group.size() if self.ep_group else 1
        choices = torch.arange(len(tokens) * m.top_k) % m.experts
        order = choices.argsort(stable=True)
        weights = self.router(tokens).sigmoid().gather(1, choices.view(-1, m.top_k)).flatten()[order]
        shared = self.shared(tokens)
        arrived = self.exchanged(tokens[order // m.top_k]).view(ep, m.experts // ep, -1, m.hidden)
        done = self.experts(arrived.transpose(0, 1).flatten(1, 2))
        returned = self.exchanged(done.unflatten(1, (ep, -1)).transpose(0, 1).flatten(0, 2))
        return shared.index_add(0, order // m.top_k, returned * weights[:, None]).view_as(x)


class Layer(nn.Module):
    def __init__(self, m, dense, fused, recompute):
        super().__init__()
        self.recompute = recompute
        self.attention = (LatentAttention if m.kv_rank else GroupedAttention)(m, fused)
        self.mlp = Mlp(m.hidden, m.ffn) if dense else Moe(m)
        self.norms = nn.ModuleList(nn.RMSNorm(m.hidden) for _ in range(2))

    def body(self, x):
        x = x + self.attention(self.norms[0](x))
        return x + self.mlp(self.norms[1](x))

    def forward(self, x):
        return checkpoint(self.body, x, use_reentrant=False) if self.recompute else self.body(x)


class Transformer(nn.Module):
    """The same weights, in every process, for the same scenario."""

    def __init__(self, scenario):
        super().__init__()
        torch.manual_seed(0)
        m, training, fused = scenario.model, scenario.training, scenario.stack.attention != "unfused"
        recomputed = (training.recompute_layers or m.layers) if training.recompute == "full" else 0
        self.embedding = nn.Embedding(m.vocab, m.hidden)
        self.layers = nn.ModuleList(Layer(m, i < m.dense_layers, fused, i < recomputed) for i in range(m.layers))
        self.norm, self.head = nn.RMSNorm(m.hidden), nn.Linear(m.hidden, m.vocab, bias=False)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(self.norm(x))
