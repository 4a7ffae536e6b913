"""Small scenarios whose sizes divide by little, so that most shards are padded."""

import planner

MOE = {
    "layers": 3,
    "hidden": 36,
    "heads": 4,
    "vocab": 101,
    "ffn": 50,
    "dense_layers": 1,
    "experts": 12,
    "top_k": 3,
    "expert_ffn": 20,
    "shared_ffn": 22,
}
MODELS = {
    "gqa": MOE | {"kv_heads": 2, "head_dim": 7},
    "mla": MOE | {"head_dim": 6, "rope_dim": 4, "v_head_dim": 5, "q_rank": 19, "kv_rank": 13},
}


def small_scenario(attention, gpus, layout, microbatches=1, overrides=None):
    """A loaded scenario that names every switch that the PyTorch model mirrors."""
    dp = gpus // (layout.get("tp", 1) * layout.get("cp", 1) * layout.get("pp", 1))
    tree = {
        "model": MODELS[attention],
        "cluster": {"system": "h100", "gpus": gpus},
        "training": {"seq_len": 32, "micro_batch": 2, "global_batch": 2 * dp * microbatches, "routing": "balanced"},
        "layout": layout,
        "stack": {
            "name": "torchtitan",
            "dispatcher": "all-to-all",
            "attention": "cudnn",
            "ep_overlap": False,
            "gather_dtype": "bf16",
            "grad_dtype": "fp32",
            "habits": {
                "gathers_mla_latents": True,
                "recompute_stops_early": True,
                "all_reduces_every_microbatch": False,
            },
        },
    }
    return planner.load(tree, overrides)
