"""Prints how many layouts a second llm-analysis evaluates for a model of Kimi K2.5's shape on 512 B300.

It runs in an environment of its own. That tool has no MLA, so attention is MHA here.
"""

import itertools
import logging
import time

from llm_analysis.analysis import ActivationRecomputation, DSZeRO, LLMAnalysis
from llm_analysis.config import DtypeConfig, GPUConfig, ModelConfig, ParallelismConfig

logging.disable()
model = ModelConfig("kimi", 61, 64, 7168, 163840, 32768, None, None, 2048, 2048 / 7168, "llama", 384, 8)
gpu = GPUConfig("b300", 288, 8000, 900, 8e-6, 2250, inter_node_bandwidth_in_GB_per_sec=100)
axes = (1, 2, 4, 8), (1, 2, 4, 8, 16), (1, 2, 4, 8), (1, 2), ActivationRecomputation, DSZeRO
layouts = list(itertools.product(*axes))
start = time.perf_counter()
for tp, pp, ep, micro_batch, recompute, zero in layouts:
    LLMAnalysis(model, gpu, DtypeConfig(), ParallelismConfig(tp, pp, 512 // (tp * pp), ep)).training(
        micro_batch, None, 1024, 32768, 10**12, recompute, zero
    )
print(len(layouts) / (time.perf_counter() - start))
