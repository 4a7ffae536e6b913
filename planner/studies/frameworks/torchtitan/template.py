"""The fixed text of the torchtitan recipe. `script.py` fills in its fields."""

RECIPE = """\
{comments}
import sys
from dataclasses import {from_dataclasses}

from torchtitan.components import loss, optimizer, quantization
{lora_import}from torchtitan.config import CompileConfig, ParallelismConfig, TrainingConfig
from torchtitan.distributed import activation_checkpoint as checkpointing
from torchtitan.models import {packages}
from torchtitan.models.{package} import config_registry
{trainer_import}

def model():
{model}
    return spec


def plan():
    # The shipped config lends its data, tokenizer and learning rate.
    config = config_registry.{config}()
{plan}
    return config


if __name__ == "__main__":
    from torchtitan.train import main

    sys.argv[1:1] = ["--module", "__main__", "--config", "plan"]
    main()
"""

KIMI_TEXT_MODEL = """\
# The plan is for the text model, which is DeepSeek V3's with no vision tower.
parts = "dim vocab_size tok_embeddings layers norm lm_head".split()
text = {part: getattr(spec.model, part) for part in parts}
text = deepseek_v3.DeepSeekV3Model.Config(**text)
spec = replace(deepseek_v3.model_registry("debugmodel"), model=text)"""

PLAIN_TRAINER_CONFIG = """\
# Kimi's own config class refuses TP and PP, which only its Muon cannot take.
config = Trainer.Config(**{f.name: getattr(config, f.name) for f in fields(config)})"""

FIXED_BUFFERS = """\
    if layer.moe:  # a CUDA graph needs buffers of a fixed size, given as a share of the worst case
        layer.moe.routed_experts.token_dispatcher.non_blocking_capacity_factor = {share}"""
