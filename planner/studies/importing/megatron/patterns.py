"""Megatron's two small notations: a list of bits for the layers, and the pipeline's layout. Neither is evaluated."""

import ast
import re

from planner.files.errors import refuse
from planner.spec.model import MAX_LAYERS

MAX_CHARACTERS = 8 * MAX_LAYERS


def layer_numbers(pattern: object) -> list[int]:
    """A pattern such as "([0]*3+[1]*58)". It gives none if it is anything else."""
    try:
        numbers = _value(ast.parse(str(pattern).strip("\"' ")[:MAX_CHARACTERS], mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []
    return numbers if isinstance(numbers, list) else []


def layer_bits(flag: str, pattern: object, layers: int) -> list[bool]:
    bits = layer_numbers(pattern)
    if len(bits) != layers or not set(bits) <= {0, 1}:
        raise refuse(flag, pattern, f"must be a number, or a list of {layers} zeros and ones such as [0]*1+[1]*3")
    return [bool(bit) for bit in bits]


def repeating(letters: str) -> str:
    """The shortest string that repeats to these letters."""
    return next(letters[:size] for size in range(1, len(letters) + 1) if letters.startswith(letters[size:]))


def _value(node: ast.expr) -> int | list[int]:
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.List(items):
            numbers = [_value(item) for item in items]
            return [number if isinstance(number, int) else -1 for number in numbers]
        case ast.BinOp(left, sign, right):
            match _value(left), sign, _value(right):
                case list(first), ast.Add(), list(second) if len(first) + len(second) <= MAX_LAYERS:
                    return first + second
                case (list(bits), ast.Mult(), int(times)) | (int(times), ast.Mult(), list(bits)):
                    if max(1, len(bits)) * times <= MAX_LAYERS:
                        return bits * times
    raise ValueError("not a list of bits")


def chunk_layers(layout: str) -> list[int]:
    """The decoder layers in each chunk of a layout such as "Et*3|(tt|)*29,m|L"."""
    error = refuse("--pipeline-model-parallel-layout", layout, "must be E, t, m, L and |, with repeats such as (t|)*3")

    def repeated(match: re.Match[str]) -> str:
        if len(match[1]) * int(match[2]) > MAX_CHARACTERS:
            raise error
        return match[1] * int(match[2])

    text = re.sub(r"""[,\s"'\\]""", "", layout)
    for repeat in (r"\(([^()]+)\)\*([0-9]{1,4})", r"([EtmL|])\*([0-9]{1,4})"):
        if len(text) > MAX_CHARACTERS:
            raise error
        text = re.sub(repeat, repeated, text)
    if len(text) > MAX_CHARACTERS or not re.fullmatch("[EtmL|]+", text):
        raise error
    return [chunk.count("t") for chunk in text.split("|")]
