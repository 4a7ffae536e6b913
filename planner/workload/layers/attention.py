"""The ops of attention: MHA, GQA and MLA; full, windowed and sparse; and their context parallelism."""

from dataclasses import replace

from planner.mesh.shards import ceil_div
from planner.spec.dtypes import BF16
from planner.spec.scenario import Scenario
from planner.workload.builder import OpBuilder
from planner.workload.ops import Collective, FusedAttention, Gemm, Instructions, MemoryBoundKernel, Op, Start, Wait

UP = ("mla_up_proj",)


def causal_keys(span: float, limit: float = 0) -> float:
    """The keys that a query sees on average in a causal span, if it may see at most `limit`."""
    return limit - limit**2 / (2 * span) if 0 < limit < span else span / 2


def document_span(scenario: Scenario) -> int:
    return min(scenario.training.document_len or scenario.training.seq_len, scenario.training.seq_len)


def attended_keys(scenario: Scenario, windowed: bool) -> float:
    model, span = scenario.model, document_span(scenario)
    limits = [model.index_top_k] if model.index_heads else []
    if windowed and model.window_kind == "chunked":
        span = min(span, model.window)
    elif windowed:
        limits.append(model.window)
    return causal_keys(span, min(limits, default=0))


class AttentionOps:
    """One layer's attention, from the normed input to the output projection."""

    def __init__(self, basics: OpBuilder, scenario: Scenario, windowed: bool) -> None:
        self.b, self.model = basics, basics.model
        self.keys, self.span = attended_keys(scenario, windowed), document_span(scenario)
        self.cp = basics.layout.cp
        self.mode = basics.layout.cp_mode if self.cp > 1 else None
        self.heads, self.key_heads = basics.per_rank(self.model.heads), basics.per_rank(self.model.key_heads)
        self.q_width = self.heads * self.model.qk_dim
        self.kv_width = self.key_heads * (self.model.qk_dim + self.model.v_dim)
        self.qk_dim, self.v_dim = self.model.qk_dim, self.model.v_dim  # as the kernel sees them
        # Sparse attention's heads share the chosen latents: "kv up" is absorbed into the queries and the output.
        self.absorbed = bool(self.model.index_heads)
        if self.absorbed:
            self.qk_dim, self.v_dim = self.model.kv_rank + self.model.rope_dim, self.model.kv_rank
            self.kv_width = self.qk_dim

    def ops(self) -> list[Op]:
        b, model = self.b, self.model
        before = self._latent_projections() if model.latent else self._projections()
        out = b.linear("attention out", b.tokens, self.heads * model.v_dim, model.hidden, "row", keep=False)
        return [*before, *self._indexer(), *self._core(), out]

    def _projections(self) -> list[Op]:
        b, model = self.b, self.model
        width = self.q_width + self.kv_width
        rotated = b.tokens * (self.q_width + self.key_heads * model.qk_dim)
        qkv = b.linear("qkv", b.tokens, model.hidden, width, "column")
        parts = (self.q_width, self.key_heads * model.qk_dim, self.key_heads * model.v_dim)
        ops = [replace(qkv, keeps=qkv.keeps - (rotated * BF16 if model.qk_norm == "none" else 0), matmuls=parts)]
        if model.qk_norm != "none":
            ops.append(b.norm("qk norm", rotated, 0))
        ops.append(self._rotary(rotated, rotated, ()))
        if self.mode == "all-gather":
            ops += self._gather(b.tokens * self.kv_width, [], keep=False)
        return ops

    def _latent_projections(self) -> list[Op]:
        """With all-gather CP, the latents travel behind the q projection, and every rank expands them all."""
        b, model = self.b, self.model
        latent = model.kv_rank + model.rope_dim
        ops = [
            b.linear("kv down", b.own_tokens, model.hidden, latent),
            b.norm("kv norm", b.own_tokens * model.kv_rank, b.saved),
        ]
        q: list[Op] = []
        if model.q_rank:
            q.append(b.linear("q down", b.own_tokens, model.hidden, model.q_rank))
            q.append(b.norm("q norm", b.own_tokens * model.q_rank, b.saved))
        q.append(
            b.linear("q up", b.tokens, model.q_rank or model.hidden, self.q_width, "column", modules=UP, keep=False)
        )
        q.append(self._rotary(b.tokens * self.q_width, b.tokens * self.q_width, UP))
        gathered = self.mode == "all-gather"
        ops += self._gather(b.own_tokens * latent, q, keep=True) if gathered else q
        keys = b.tokens * (self.cp if gathered and not self.absorbed else 1)
        width = self.heads * (model.plain_dim + model.v_dim)
        ops.append(b.linear("kv up", keys, model.kv_rank, width, "column", modules=UP, keep=False))
        made = keys * (self.kv_width + self.absorbed * self.heads * self.qk_dim)
        ops.append(self._rotary(made, made, UP))
        return ops

    def _rotary(self, moved: float, kept: float, modules: tuple[str, ...]) -> Op:
        sweep = (MemoryBoundKernel("rotary", 2 * moved * BF16, launches=2),)
        return Op(sweep, sweep, kept * BF16, kept * BF16, modules)

    def _gather(self, elements: float, beside: list[Op], keep: bool) -> list[Op]:
        size = elements * BF16 * self.cp
        gather = Start("cp", Collective("cp gather", "all_gather", ("cp",), size))
        scatter = Start("cp", Collective("cp reduce-scatter", "reduce_scatter", ("cp",), size))
        return [Op((gather,), (Wait("cp"),)), *beside, Op((Wait("cp"),), (scatter,), size, size * keep)]

    def _indexer(self) -> list[Op]:
        """It scores every earlier key to choose some, and learns only from those that it chose."""
        b, model = self.b, self.model
        if not model.index_heads:
            return []
        tokens, keys, dim = b.tokens / b.tp, causal_keys(self.span), model.index_dim
        rows = tokens * model.index_heads
        scores = FusedAttention("indexer", rows, keys, dim, 0, "bf16")
        top_k = MemoryBoundKernel("indexer top-k", 2 * 4 * tokens * keys, "copy", launches=2)
        gather = Collective("cp gather", "all_gather", ("cp",), b.tokens * self.cp * dim * BF16)
        backward = replace(scores, keys=self.keys, backward=True)
        chosen = 4 * b.tokens * min(model.index_top_k, self.span)
        return [
            b.linear("indexer q", tokens, model.q_rank, model.index_heads * dim),
            b.linear("indexer k", tokens, model.hidden, dim + model.index_heads),
            Op((gather, scores, top_k), (backward,), chosen, chosen, role="costly"),
        ]

    def _core(self) -> list[Op]:
        b = self.b
        output = b.tokens * self.heads * self.v_dim * BF16
        if self.mode == "all-to-all":  # each rank takes whole sequences for some of the heads
            queries = b.tokens * self.cp * ceil_div(self.heads, self.cp)
            keys = self.kv_width if self.absorbed else ceil_div(self.key_heads, self.cp) * (self.qk_dim + self.v_dim)
            inputs = (queries * self.qk_dim + b.tokens * self.cp * keys) * BF16
            return [self._transpose(inputs, 0), self._kernel(queries, output), self._transpose(output, output)]
        return [self._kernel(b.tokens * self.heads, output)]

    def _transpose(self, size: float, keeps: float) -> Op:
        steps = (MemoryBoundKernel("cp reorder", 2 * size), Collective("cp all-to-all", "all_to_all", ("cp",), size))
        return Op(steps, steps, size, keeps)

    def _kernel(self, queries: float, output: float) -> Op:
        b, model = self.b, self.model
        blocks = self.cp if self.mode == "ring" else 1
        scores = 0.0
        if b.stack.attention == "unfused":
            scores = queries * b.training.seq_len
            forward, backward = self._unfused(queries, b.training.seq_len / blocks)
        else:
            dtype = "fp8" if b.stack.fp8_attention else "bf16"
            kernel = FusedAttention("attention", queries, self.keys / blocks, self.qk_dim, self.v_dim, dtype)
            layout = MemoryBoundKernel("attention layout", output / blocks, "layout")
            forward = (*b.cast(b.tokens * (self.heads * self.qk_dim + self.kv_width) / blocks, dtype), kernel, layout)
            backward = (*b.cast(output / BF16 / blocks, dtype), layout, replace(kernel, backward=True), layout)
        if blocks > 1:
            size = b.tokens * self.kv_width * BF16
            forward, backward = self._ring(forward, size, output), self._ring(backward, 2 * size, output + size)
        if self.mode == "all-gather" and not model.latent:  # a rank saves only its own keys and values
            size = b.tokens * self.kv_width * BF16 * self.cp
            backward = (Collective("cp gather", "all_gather", ("cp",), size), *backward)
        transposed = b.stack.habits.sequence_first and b.stack.attention in ("flash2", "flash3")
        projected = output / BF16 / self.v_dim * model.v_dim * b.saved  # as the output projection saves it
        copy = projected if transposed or self.absorbed or b.saved < BF16 else 0
        lends = copy or output * (self.mode != "all-to-all")
        keeps = output + copy + 4 * queries + scores * b.stack.tuning.score_bytes
        return Op(forward, backward, output, keeps, ("attention",), "costly", scores * BF16, lends)

    def _unfused(self, queries: float, keys: float) -> tuple[Instructions, Instructions]:
        """Batched GEMMs over the whole square of scores, which goes through memory."""
        groups = round(queries / keys) or 1
        score = Gemm("attention", queries / groups, keys, self.model.qk_dim, "bf16", groups)
        value = Gemm("attention", queries / groups, self.model.v_dim, keys, "bf16", groups)
        softmax = MemoryBoundKernel("softmax", 2 * queries * keys * BF16, "score", launches=2)
        return (score, softmax, value), (score, value, replace(softmax, bytes=1.5 * softmax.bytes), value, score)

    def _ring(self, block: Instructions, passed: float, merged: float) -> Instructions:
        """Each block of keys travels to the next rank while the last one is in use."""
        send = Start("cp", Collective("cp ring", "send", ("cp",), passed))
        merge = MemoryBoundKernel("cp merge", 3 * merged, launches=2)
        return (send, *block, Wait("cp"), merge) * (self.cp - 1) + block
