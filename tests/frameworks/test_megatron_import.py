"""The importer's table of flags and its defaults, against Megatron's own parser."""

import argparse
import sys

import pytest
import torch
from launch_files import H100, SMALL_GPT, imported
from megatron.training import arguments
from test_megatron_export import gpu_libraries  # noqa: F401 - a fixture

import planner
from planner.studies.importing.megatron.flags import is_known, named, names_of, parsed, unmodelled_defaults

ACTIONS = arguments.add_megatron_arguments(argparse.ArgumentParser(add_help=False))._actions
REST = "--max-position-embeddings 512 --train-iters 9 --lr 1e-4 --mock-data --tokenizer-type NullTokenizer"
MOE = "--num-experts 4 --disable-bias-linear "
COMMANDS = [
    "",
    "--swiglu --group-query-attention --kv-channels 32 --tensor-model-parallel-size 1 --add-qkv-bias",
    "--use-distributed-optimizer --grad-reduce-in-bf16 --context-parallel-size 2 --recompute-activations",
    "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1 --overlap-grad-reduce",
    "--num-layers 6 --pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 2 "
    "--account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split",
    "--multi-latent-attention --q-lora-rank 64 --position-embedding-type rope --fp8-format hybrid",
    MOE + "--tensor-model-parallel-size 2 --sequence-parallel --expert-model-parallel-size 2",
    MOE + "--moe-layer-freq ([0]*1+[1]*3) --moe-token-dispatcher-type flex --expert-model-parallel-size 4",
    "--use-megatron-fsdp --ckpt-format fsdp_dtensor --use-distributed-optimizer --no-gradient-accumulation-fusion",
    "--window-size 63,0 --window-attn-skip-freq 2 --recompute-granularity full --recompute-method block "
    "--recompute-num-layers 2",
]


def test_every_flag_is_known_under_the_name_that_the_dump_has():
    for action in ACTIONS:
        name, _ = named(action.dest.replace("parallel_save_deprecated", "parallel_save"))
        assert is_known(name), action.dest
        for flag in action.option_strings:
            is_negation = isinstance(action, argparse.BooleanOptionalAction) and flag.startswith("--no-")
            assert named(flag) == (name, action.const is False or is_negation), flag
            if action.nargs == 0 and not named(flag)[1]:
                assert name in names_of("switches") | names_of("mapped"), flag


def test_the_defaults_of_unmodelled_flags_are_the_parsers():
    for action in ACTIONS:
        name, _ = named(action.dest)
        if name in unmodelled_defaults() and action.default != argparse.SUPPRESS:
            assert unmodelled_defaults()[name] == (action.default or False), name
            assert not action.default or parsed(str(action.default)) == action.default, name


@pytest.mark.parametrize("flags", COMMANDS)
def test_a_command_line_imports_as_megatrons_dump_of_it_does(flags, monkeypatch, capsys, tmp_path):
    """The dump has every default that Megatron works out, so this checks those that the importer works out."""
    words = f"{SMALL_GPT} {REST} {flags}".split()
    monkeypatch.setenv("WORLD_SIZE", "8")
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32" if "fsdp" in flags else "1")
    monkeypatch.setattr(sys, "argv", ["pretrain_gpt.py", *words])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    args = arguments.validate_args(arguments.parse_args())
    capsys.readouterr()
    arguments._print_args("arguments", args)

    from_dump = imported(tmp_path, {"train.log": capsys.readouterr().out}, H100)
    quoted = " ".join(f"'{word}'" for word in words)
    from_script = imported(tmp_path, f"#!/bin/bash\ntorchrun --nproc_per_node 8 pretrain_gpt.py {quoted}", H100)
    assert planner.simulate(from_script.scenario).step == planner.simulate(from_dump.scenario).step
    assert from_script.scenario.layout == from_dump.scenario.layout
    assert sorted(from_script.unmodelled) == sorted(from_dump.unmodelled)
