"""The rules for single values, and `Table`, the base of every table of a scenario."""

import math
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from planner.files.errors import either, refuse
from planner.spec.table_errors import explain

# The suffixes that a number may have: "32k" tokens in a sequence are 32,768, and "15.5T" in a run are 15.5e12.
BINARY = {"k": 2**10, "m": 2**20}
DECIMAL = {"k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
NUMERAL = r"[-+]?(?:[1-9]\d{0,2}(?:,\d{3})+|\d[\d_]*)(?:\.\d+)?(?:[eE][-+]?\d{1,3})?"
_NUMERAL_AND_SUFFIX = re.compile(rf"({NUMERAL}) ?([a-z]?)", re.ASCII)
_MAX_NUMERAL_CHARACTERS = 99

# Other words for a choice. Every word here may be written in any case, and with `-`, `_` or a space anywhere, which
# is why some choices are listed without a synonym.
SYNONYMS = {
    "all-to-all": ("a2a", "all2all"),
    "all-gather": (),
    "ring": ("p2p",),
    "bf16": ("bfloat16",),
    "fp16": ("float16",),
    "fp32": ("float32",),
    "fp8-block": ("fp8-blockwise",),
    "fsdp": ("fsdp2", "zero3"),
    "interleaved": ("interleaved-1f1b",),
    "zero-bubble": ("zb-h1",),
    "dualpipe-v": (),
    "adamw": ("adam",),
    "flash2": ("fa2", "flash-attention-2"),
    "flash3": ("fa3", "flash-attention-3"),
    "flex": ("flex-attention",),
    **dict.fromkeys(("per-op", "zero1", "zero2", "gpipe", "dualpipe", "deepep", "hybridep", "mxfp8", "nvfp4"), ()),
}
_SEPARATOR = re.compile("[-_ ]")
_CHOICE_OF_WORD = {word.replace("-", ""): name for name, others in SYNONYMS.items() for word in (name, *others)}


def _parse_numeral(text: str, suffixes: Mapping[str, int]) -> Decimal | None:
    """The number in text such as "4,096" or "32k", or None if it is not one."""
    if len(text) > _MAX_NUMERAL_CHARACTERS:
        return None
    match = _NUMERAL_AND_SUFFIX.fullmatch(text.strip().lower())
    if not match:
        return None
    numeral, suffix = match.groups()
    if suffix and suffix not in suffixes:
        return None
    return Decimal(re.sub("[,_]", "", numeral)) * suffixes.get(suffix, 1)


def _exact_number(value: object, suffixes: Mapping[str, int]) -> Decimal | None:
    """A finite number of any type (NumPy's too) or its text, without rounding. None for anything else."""
    if isinstance(value, str):
        return _parse_numeral(value, suffixes)
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        return None
    try:
        if not math.isfinite(value):
            return None
        if hasattr(value, "__index__"):
            return Decimal(value.__index__())
        return Decimal(float(value))
    except (TypeError, ValueError, OverflowError):
        return None


class Range:
    """The validator behind `whole` and `real`. It is an object so that the JSON Schema can read its bounds."""

    def __init__(self, low: float, high: float, *, is_whole: bool, suffixes: Mapping[str, int]) -> None:
        self.low = low
        self.high = high
        self.is_whole = is_whole
        self.suffixes = suffixes

    def __call__(self, value: object) -> float:
        number = _exact_number(value, self.suffixes)
        if number is None:
            raise ValueError(self._rule)
        if self.is_whole:
            return self._as_whole(number)
        return self._as_real(float(number))

    @property
    def _rule(self) -> str:
        if self.is_whole:
            return f"must be a whole number from {self.low:,} to {self.high:,}"
        return f"must be a number from {self.low:g} to {self.high:g}"

    def _clamped(self, number: float) -> float:
        return min(max(number, self.low), self.high)

    def _as_whole(self, number: Decimal) -> int:
        if self.low <= number <= self.high and number == int(number):
            return int(number)
        closest = {self._clamped(math.floor(number)), self._clamped(math.ceil(number))}
        raise ValueError(f"{self._rule}. Try {either(sorted(closest))}")

    def _as_real(self, number: float) -> float:
        if self.low <= number <= self.high:
            return number
        raise ValueError(f"{self._rule}. Try {self._clamped(number):g}")


def whole(low: int, high: int, suffixes: Mapping[str, int] | None = None) -> BeforeValidator:
    """The rule for a whole number from `low` to `high`. It accepts `8.0`, `"4,096"` and the given suffixes."""
    return BeforeValidator(Range(low, high, is_whole=True, suffixes=suffixes or {}))


def real(low: float, high: float) -> BeforeValidator:
    """The rule for a finite number from `low` to `high`."""
    return BeforeValidator(Range(low, high, is_whole=False, suffixes={}))


def check(key: str, value: object, rule: BeforeValidator) -> Any:
    """Apply a `whole` or `real` rule outside any table, as to a function's argument. The error names `key`."""
    try:
        return rule.func(value)  # type: ignore[call-arg]
    except ValueError as error:
        raise refuse(key, value, str(error)) from None


def _strict_bool(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("must be true or false")
    return value


def canonical(name: object) -> object:
    """A name in lower case, with hyphens for its spaces and underscores. Anything but text passes through."""
    if not isinstance(name, str):
        return name
    return re.sub("[ _]", "-", name.strip().lower())


def choice(word: object) -> object:
    """Our spelling of one of a key's choices: "ZeRO-1" is "zero1". Anything but text passes through."""
    if not isinstance(word, str):
        return word
    without_separators = _SEPARATOR.sub("", word.lower())
    return _CHOICE_OF_WORD.get(without_separators, canonical(word))


NAME = BeforeValidator(choice)
"""Lets a `Literal` be written in any case, or as one of its `SYNONYMS`."""

OR_NONE = BeforeValidator(lambda value: None if canonical(value) == "none" else value)
"""Lets a key that turns something on be written as "none"."""

Flag = Annotated[bool, BeforeValidator(_strict_bool)]
Length = Annotated[int, whole(1, 2**26, BINARY)]
"""A length in tokens."""


class Table(BaseModel):
    """A frozen table in which an unknown key is an error.

    A key's `Field(description=...)` is what users read in the manual and in their editors. Pydantic's
    `use_attribute_docstrings` would parse the source of every table at every start, which takes about 45 ms.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, protected_namespaces=())


T = TypeVar("T", bound=Table)


def validate(table: type[T], data: object, prefix: str, elsewhere: Mapping[str, str] | None = None) -> T:
    """Build `table` from `data`, or raise a `ScenarioError` of one sentence.

    `prefix` is the table's own key, such as "layout". `elsewhere` maps the names of other tables' keys to their dotted
    keys, for the hint that a key in the wrong table gets.
    """
    try:
        return table.model_validate(data)
    except ValidationError as error:
        raise explain(error, table, prefix, elsewhere or {}) from None


def divisors(number: int) -> list[int]:
    """Every whole number that divides `number`, in order."""
    found = set()
    for divisor in range(1, math.isqrt(number) + 1):
        if number % divisor == 0:
            found.add(divisor)
            found.add(number // divisor)
    return sorted(found)
