"""The `[inference]` table: a deployment that serves the scenario's model."""

from typing import Annotated

from planner.spec.values import BINARY, Table, real, whole


class Inference(Table):
    input_len: Annotated[int, whole(1, 2**26, BINARY)] = 8192
    output_len: Annotated[int, whole(1, 2**26, BINARY)] = 1024
    prefix_cache_hits: Annotated[float, real(0, 1)] = 0.0
