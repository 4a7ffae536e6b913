"""Small models with the newer kinds of layer. Each has experts, so that EP is legal."""

from jobs import MLA, MOE

LINEAR = {"mixer_pattern": "LLLA", "linear_heads": 16, "linear_key_dim": 128, "linear_value_dim": 128}
INDEXER = {"index_heads": 8, "index_dim": 64, "index_top_k": 512}

DELTANET = MOE | LINEAR | {"linear_key_heads": 8, "attention_gate": True}
KDA = MLA | LINEAR | {"linear_kind": "kda", "attention_gate": True, "residual_block": 2}
KDA |= {"expert_latent": 1024, "latent_norm": True}
MAMBA = MOE | LINEAR | {"linear_kind": "mamba2", "linear_key_heads": 4, "linear_value_dim": 64, "gated": False}
MAMBA |= {"mixer_pattern": "L-LA-", "mixers_alone": True, "layers": 10, "dense_layers": 2, "expert_latent": 512}
SHARED_INDEX = MLA | INDEXER | {"index_pattern": "FFSS"}
COMPRESSED = MOE | INDEXER | {"compress_pattern": "WSHS", "kv_heads": 1, "head_dim": 512, "window": 128}
COMPRESSED |= {"q_rank": 768, "out_groups": 4, "out_rank": 512, "residual_streams": 4, "attention_sinks": True}

HYBRIDS = {"deltanet": DELTANET, "kda": KDA, "mamba": MAMBA, "shared index": SHARED_INDEX, "compressed": COMPRESSED}
