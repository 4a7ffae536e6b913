"""The types of single values, and strict tables of them whose errors read as one sentence."""

import difflib
import math
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from planner.files.errors import ScenarioError, UnknownKey, either, refuse, shown

BINARY = {"k": 2**10, "m": 2**20}
DECIMAL = {"k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
NUMERAL = r"[-+]?(?:[1-9]\d{0,2}(?:,\d{3})+|\d[\d_]*)(?:\.\d+)?(?:[eE][-+]?\d{1,3})?"
_NUMBER = re.compile(rf"({NUMERAL}) ?([a-z]?)", re.ASCII)

# Other words for a choice. Like the choices themselves, they may have any case, and `-`, `_` or a space anywhere.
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
    **dict.fromkeys(("per-op", "zero1", "gpipe", "dualpipe", "deepep", "hybridep", "mxfp8", "nvfp4"), ()),
}
_SEPARATOR = re.compile("[-_ ]")
_MEANINGS = {word.replace("-", ""): name for name, others in SYNONYMS.items() for word in (name, *others)}


def _number(value: object, suffixes: Mapping[str, int]) -> Decimal | None:
    if isinstance(value, str):
        match = _NUMBER.fullmatch(value.strip().lower()) if len(value) < 100 else None
        if not match or (match[2] and match[2] not in suffixes):
            return None
        return Decimal(re.sub("[,_]", "", match[1])) * suffixes.get(match[2], 1)
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        return None
    try:
        if not math.isfinite(value):
            return None
        return Decimal(value.__index__() if hasattr(value, "__index__") else float(value))
    except (TypeError, ValueError, OverflowError):
        return None


class Range:
    """The rule of `whole` or `real`, which is their validator's `func`."""

    def __init__(self, low: float, high: float, is_whole: bool, suffixes: Mapping[str, int]) -> None:
        self.low, self.high, self.is_whole, self.suffixes = low, high, is_whole, suffixes

    def __call__(self, value: object) -> float:
        number, low, high, hint = _number(value, self.suffixes), self.low, self.high, ""
        if number is not None and self.is_whole:
            if low <= number <= high and number == int(number):
                return int(number)
            hint = either(sorted({min(max(v, low), high) for v in (math.floor(number), math.ceil(number))}))
        elif number is not None:
            if low <= float(number) <= high:
                return float(number)
            hint = f"{min(max(float(number), low), high):g}"
        rule = f"a whole number from {low:,} to {high:,}" if self.is_whole else f"a number from {low:g} to {high:g}"
        raise ValueError(f"must be {rule}" + f". Try {hint}" * bool(hint))


def whole(low: int, high: int, suffixes: Mapping[str, int] | None = None) -> BeforeValidator:
    """A whole number from `low` to `high`. `8.0`, `"4,096"` and the given suffixes are understood."""
    return BeforeValidator(Range(low, high, True, suffixes or {}))


def real(low: float, high: float) -> BeforeValidator:
    """A finite number from `low` to `high`."""
    return BeforeValidator(Range(low, high, False, {}))


def check(key: str, value: object, rule: BeforeValidator) -> Any:
    """A function's argument, held to `whole` or `real`."""
    try:
        return rule.func(value)  # type: ignore[call-arg]
    except ValueError as error:
        raise refuse(key, value, str(error)) from None


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("must be true or false")
    return value


def canonical(name: object) -> object:
    """A name without regard to case, spaces or underscores."""
    return re.sub("[ _]", "-", name.strip().lower()) if isinstance(name, str) else name


def choice(word: object) -> object:
    """One of a key's few values, in our spelling."""
    return _MEANINGS.get(_SEPARATOR.sub("", word.lower()), canonical(word)) if isinstance(word, str) else word


FLAG = BeforeValidator(_flag)
NAME = BeforeValidator(choice)

Flag = Annotated[bool, FLAG]
Length = Annotated[int, whole(1, 2**26, BINARY)]


class Table(BaseModel):
    """A frozen table in which an unknown key is an error. The string under a key describes it, for `schema.py`."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, protected_namespaces=())


T = TypeVar("T", bound=Table)


def validate(table: type[T], data: object, prefix: str, elsewhere: Mapping[str, str] | None = None) -> T:
    """Build `table` from `data`, found under the key `prefix`. `elsewhere` maps stray keys to their homes."""
    try:
        return table.model_validate(data)
    except ValidationError as error:
        # A misspelt key also makes the intended one missing; the misspelling is the cause.
        first = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
        raise _explain(table, first, prefix, elsewhere or {}) from None


def unknown_key(prefix: str, word: str, known: list[str], elsewhere: Mapping[str, str]) -> UnknownKey:
    """The error for a key that the table `prefix` does not have."""
    dot = f"{prefix}." if prefix else ""
    own = {key: dot + key for key in known}
    homes = {name: own.get(home.rpartition(".")[2], home) for name, home in elsewhere.items()} | own
    lower = word[:80].lower()
    close = difflib.get_close_matches(lower, homes, n=1, cutoff=0.75) or difflib.get_close_matches(lower, known, n=1)
    close = close or [key for key in known if lower in key]
    if "." in word and word in homes.values():
        return UnknownKey(f"{dot}{word}: unknown key. In a file, a dotted key is a key inside a table.")
    hint = f"Did you mean {homes[close[0]]}?" if close else f"Known keys: {', '.join(known)}."
    return UnknownKey(f"{dot}{word if word.isprintable() else shown(word)}: unknown key. {hint}")


def _explain(table: type[Table], error: ErrorDetails, prefix: str, elsewhere: Mapping[str, str]) -> ScenarioError:
    path = [str(part) for part in error["loc"] if not isinstance(part, int) and part != "[key]"]
    key, value = ".".join([prefix, *path]), error["input"]
    match error["type"]:
        case "extra_forbidden":
            return unknown_key(".".join([prefix, *path[:-1]]), path[-1], _keys(table, path[:-1]), elsewhere)
        case "missing":
            return ScenarioError(f"{key} is required.")
        case "literal_error":
            choices = re.findall(r"'([^']*)'", error["ctx"]["expected"])
            close = difflib.get_close_matches(shown(value).strip('"'), choices, n=1)
            return refuse(key, value, f"must be {either(choices) if choices else error['ctx']['expected']}", close)
        case "value_error":
            reason = error["ctx"]["error"]
            return reason if isinstance(reason, ScenarioError) else refuse(key, value, str(reason))
        case "model_type" | "dict_type":
            return refuse(key, value, "must be a table")
        case "tuple_type":
            return refuse(key, value, "must be a list, in square brackets")
    return ScenarioError(f"{key} = {shown(value)}: {error['msg'].lower()}.")


def _keys(table: Any, path: list[str]) -> list[str]:
    """The keys of the table nested at `path`, through any dictionaries of tables."""
    for part in path:
        table = table.model_fields[part].annotation if hasattr(table, "model_fields") else get_args(table)[-1]
    return list(getattr(table, "model_fields", ()))


def divisors(number: int) -> list[int]:
    """Every whole number that divides `number`, in order."""
    small = [d for d in range(1, int(number**0.5) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})
