"""Lets torchtitan and Megatron-Core be imported with no GPU, and without their data and logging libraries."""

import sys
import typing
from unittest.mock import MagicMock

import torch  # noqa: F401 - before the stand-ins, so that it takes none of them for real
import typing_extensions

DATA_AND_LOGS = """
datasets datasets.distributed requests torch.utils.tensorboard
torchvision torchvision.io torchvision.transforms torchvision.transforms.v2 torchvision.transforms.v2.functional
"""

sys.modules.update({name: MagicMock() for name in DATA_AND_LOGS.split()})
typing.override = typing_extensions.override  # all that Megatron-Core needs of Python 3.12
