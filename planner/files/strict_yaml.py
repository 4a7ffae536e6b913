"""YAML without its surprises: a key given twice, aliases that multiply, and numbers in base 8 or 60."""

import re
from typing import Any

import yaml


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str, most_values: int, most_depth: int) -> None:
        super().__init__(text)
        self.most_values, self.most_depth, self.values, self.depth = most_values, most_depth, 0, 0
        self.sizes: dict[int, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """An alias counts as all that it stands for, before anything is built from it."""
        before, line = self.values, self.line + 1
        self.depth += 1
        if self.depth > self.most_depth + 1:
            raise ValueError(f"line {line}: nested more than {self.most_depth} deep")
        is_alias = self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        self.depth -= 1
        if is_alias and id(node) not in self.sizes:
            raise ValueError(f"line {line}: an alias stands inside what it stands for")
        self.values += self.sizes.get(id(node), 1)
        self.sizes[id(node)] = self.values - before
        if self.values > self.most_values:
            raise ValueError(f"line {line}: more than {self.most_values:,} keys and values, with aliases written out")
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise ValueError(f"line {key.start_mark.line + 1}: the key {key.value} appears twice")
            seen.add(key.value)
        return node

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        """To YAML 1.1, 0512 is 330 and 1:30 is 90. They stay text, which the key's own rule reads or refuses."""
        if node.tag.endswith((":int", ":float")) and re.match(r"[-+]?(0[\d_]+$|\d+:)", str(node.value)):
            return node.value
        try:
            return super().construct_object(node, deep)
        except (LookupError, AttributeError, TypeError, ValueError):  # PyYAML trusts a tag, and a date's digits
            raise yaml.YAMLError(f"line {node.start_mark.line + 1}: not a valid {node.tag.split(':')[-1]}") from None


def parse(text: str, most_values: int, most_depth: int) -> Any:
    """One document's value, or a `ValueError` that names the line."""
    try:
        return _Loader(text, most_values, most_depth).get_single_data()
    except (yaml.YAMLError, OverflowError) as error:
        raise ValueError(str(error).replace('in "<unicode string>", ', "at ")) from None
