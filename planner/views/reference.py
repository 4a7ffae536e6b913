"""The manual's tables of keys, made from the JSON Schema. `python -m planner.views.reference docs` rewrites them.

Each stands between `<!-- keys: NAME -->` and `<!-- end -->`. The rest of a page is prose, and is left as it is.
Ranges, and the meanings of a profile's own keys such as `stack.tuning`, are left to `planner schema KEY`.
"""

import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from planner.files.write import write_text
from planner.spec.loading import aliases
from planner.spec.loading.keys import SECTIONS
from planner.spec.search import AXES
from planner.spec.values import SYNONYMS
from planner.views.format.keys import Key, all_keys, code_list

PAGES = ("scenarios.md", "input.md")
# Keys that share one row: those that come with a profile or a config.json, and the search's axes.
NAMED_ONLY = {
    "model": """name description source sparse_compression heavy_compression out_groups out_rank latent_norm
        index_dim linear_key_heads linear_key_dim linear_value_dim linear_conv linear_gate_rank norms_per_layer qk_norm
        qkv_bias out_bias mlp_bias expert_bias router_bias attention_sinks attention_gate shared_gate
        checkpoint_mtp_layers left_out""",
    "cluster": """description like sources vendor precisions bf16_tflops fp8_tflops fp4_tflops hbm_tb_per_s sms
        sustained_clock low_precision_clock speed_spread host_speed context_gib communicator_gib scale_up
        ring_chunk_kib spine_hop_us networks curves anchors""",
    "stack": "description like habits supports tuning",
    "search": " ".join(AXES),
}
_GENERATED_BLOCK = re.compile(r"<!-- keys: (\S+) -->\n.*?<!-- end -->", re.DOTALL)


def _markdown_table(headings: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    rule = "|" + "---|" * len(headings)
    lines = [_markdown_row(headings), rule, *map(_markdown_row, rows)]
    return "\n".join(lines) + "\n"


def _markdown_row(cells: Iterable[str]) -> str:
    escaped = [cell.replace("|", "\\|") for cell in cells]
    return f"| {' | '.join(escaped)} |"


def _key_row(key: Key) -> tuple[str, str, str]:
    """Its name, default and meaning. The meaning ends with the names that it takes, unless it has said them all."""
    meaning = key.meaning
    if not all(f"`{choice}`" in meaning for choice in key.choices):
        meaning += f" Takes {code_list(key.choices)}."
    default = f"`{key.default}`" if key.default else ""
    return f"`{key.path[-1]}`", default, meaning


def _section_table(section: str, keys: Iterable[Key]) -> str:
    own_keys = [key for key in keys if key.path[:-1] == (section,)]
    named_only = NAMED_ONLY.get(section, "").split()
    rows = [_key_row(key) for key in own_keys if key.path[-1] not in named_only]
    if named_only:
        names = [key.path[-1] for key in own_keys if key.path[-1] in named_only]
        rows.append((code_list(names), "", f"See `planner schema {section}`."))
    return _markdown_table(("key", "default", "meaning"), rows)


def _names_by_value(mapping: Mapping[str, str]) -> dict[str, list[str]]:
    """The inverse of a mapping in which several names have one value."""
    groups: dict[str, list[str]] = {}
    for name, value in mapping.items():
        groups.setdefault(value, []).append(name)
    return groups


def _also_written_table(heading: str, others: Mapping[str, Sequence[str]]) -> str:
    rows = [(f"`{ours}`", code_list(names)) for ours, names in others.items() if names]
    return _markdown_table((heading, "also"), rows)


def _generated_tables() -> dict[str, str]:
    """Every table's Markdown, under the name in its marker."""
    keys = all_keys()
    tables = {}
    for section in SECTIONS:
        tables[section] = _section_table(section, keys)
    tables["spellings"] = _also_written_table("key", _names_by_value(aliases.SPELLINGS))
    tables["different"] = code_list(aliases.DIFFERENT) + "\n"
    tables["synonyms"] = _also_written_table("value", SYNONYMS)
    return tables


def current_pages(folder: Path) -> dict[Path, str]:
    """The text that each page should have. A table that has no marker yet gets one at the end of the first page."""
    tables = _generated_tables()
    pages = {}
    marked = set()
    for page in PAGES:
        text = (folder / page).read_text(encoding="utf-8")
        pages[folder / page] = text
        marked.update(_GENERATED_BLOCK.findall(text))
    for name in tables:
        if name not in marked:
            pages[folder / PAGES[0]] += f"\n## {name}\n\n<!-- keys: {name} -->\n<!-- end -->\n"

    def filled(block: re.Match[str]) -> str:
        name = block[1]
        return f"<!-- keys: {name} -->\n\n{tables[name]}\n<!-- end -->"

    return {path: _GENERATED_BLOCK.sub(filled, text) for path, text in pages.items()}


def main(folder: str = "docs") -> None:
    for path, text in current_pages(Path(folder)).items():
        write_text(path, text)


if __name__ == "__main__":
    main(*sys.argv[1:2])
