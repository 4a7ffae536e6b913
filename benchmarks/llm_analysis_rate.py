"""Prints how many layouts a second llm-analysis evaluates for a model of Kimi K2.5's shape on 512 B300.

It runs in an environment of its own. That tool has no MLA, so attention is MHA here.
"""

import itertools
import logging
import time

from llm_analysis.analysis import ActivationRecomputation, DSZeRO, LLMAnalysis
from llm_analysis.config import DtypeConfig, GPUConfig, ModelConfig, ParallelismConfig

GPUS = 512
GLOBAL_BATCH = 1024
SEQ_LEN = 32768
TOKENS = 10**12

logging.disable()
model = ModelConfig("kimi", 61, 64, 7168, 163840, 32768, None, None, 2048, 2048 / 7168, "llama", 384, 8)
gpu = GPUConfig("b300", 288, 8000, 900, 8e-6, 2250, inter_node_bandwidth_in_GB_per_sec=100)
tp_degrees = (1, 2, 4, 8)
pp_degrees = (1, 2, 4, 8, 16)
ep_degrees = (1, 2, 4, 8)
micro_batches = (1, 2)
layouts = list(itertools.product(tp_degrees, pp_degrees, ep_degrees, micro_batches, ActivationRecomputation, DSZeRO))

start = time.perf_counter()
for tp, pp, ep, micro_batch, recompute, zero in layouts:
    dp = GPUS // (tp * pp)
    analysis = LLMAnalysis(model, gpu, DtypeConfig(), ParallelismConfig(tp, pp, dp, ep))
    analysis.training(micro_batch, None, GLOBAL_BATCH, SEQ_LEN, TOKENS, recompute, zero)
print(len(layouts) / (time.perf_counter() - start))
