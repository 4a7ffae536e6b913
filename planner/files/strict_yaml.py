"""A YAML loader that refuses duplicate keys and aliases that blow up, and has no numbers in base 8 or 60."""

import re
from typing import Any

import yaml

_OCTAL_OR_BASE_60 = re.compile(r"[-+]?(0[\d_]+$|\d+:)")


class _StrictLoader(yaml.SafeLoader):
    """PyYAML's safe loader, with limits on the size and the depth of a document."""

    def __init__(self, text: str, max_values: int, max_depth: int) -> None:
        super().__init__(text)
        self.max_values = max_values
        self.max_depth = max_depth
        self.values = 0
        self.depth = 0
        self.expanded_sizes: dict[int, int] = {}  # for a finished node's id, its values with aliases written out

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Enforce the limits before any object is built. An alias counts as everything that it refers to."""
        line = self.line + 1
        if self.depth > self.max_depth:
            raise ValueError(f"line {line}: nested more than {self.max_depth} deep")

        values_before = self.values
        is_alias = self.check_event(yaml.AliasEvent)
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1

        if is_alias and id(node) not in self.expanded_sizes:
            raise ValueError(f"line {line}: an alias stands inside what it stands for")
        self.values += self.expanded_sizes.get(id(node), 1)
        self.expanded_sizes[id(node)] = self.values - values_before
        if self.values > self.max_values:
            raise ValueError(f"line {line}: more than {self.max_values:,} keys and values, with aliases written out")
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Refuse a key that appears twice, where PyYAML would keep the last."""
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in seen:
                raise ValueError(f"line {key.start_mark.line + 1}: the key {key.value} appears twice")
            seen.add(key.value)
        return node

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        """YAML 1.1 reads 0512 as 330 and 1:30 as 90. Here they stay text, for the key's own rule to read or refuse."""
        is_number = node.tag.endswith((":int", ":float"))
        if is_number and _OCTAL_OR_BASE_60.match(str(node.value)):
            return node.value
        try:
            return super().construct_object(node, deep)
        except (LookupError, AttributeError, TypeError, ValueError):
            # PyYAML does not check that a value suits its explicit tag, or that a date exists.
            type_name = node.tag.split(":")[-1]
            raise yaml.YAMLError(f"line {node.start_mark.line + 1}: not a valid {type_name}") from None


def parse(text: str, max_values: int, max_depth: int) -> Any:
    """The value of a single YAML document. Raises a `ValueError` that names the line."""
    try:
        return _StrictLoader(text, max_values, max_depth).get_single_data()
    except (yaml.YAMLError, OverflowError) as error:
        raise ValueError(str(error).replace('in "<unicode string>", ', "at ")) from None
