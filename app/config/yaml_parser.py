"""The YAML dialect of config files: ruamel.yaml, with identifier values as strings and tabs as separators."""

import re
from typing import Any, Literal

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import ScalarNode

TAG_PREFIX = "tag:yaml.org,2002:"
NUMERIC_TAGS = (f"{TAG_PREFIX}int", f"{TAG_PREFIX}float", f"{TAG_PREFIX}timestamp")
YAML_ERRORS = (YAMLError, ValueError, TypeError, RecursionError)  # all that ruamel.yaml raises for invalid text
# The values of these keys are identifiers, so 0123456 and 12E345 must not be parsed as numbers.
STRING_KEYS = {"serial", "resource", "host", "key", "file", "producer", "lut", "flatness"}


class _StringKeyComposer(Composer):
    def compose_node(self, parent: Any, index: Any) -> Any:
        """Tag a numeric scalar as a string if `index`, its key, is in `STRING_KEYS`."""
        node = super().compose_node(parent, index)
        if isinstance(index, ScalarNode) and index.value in STRING_KEYS and node.tag in NUMERIC_TAGS:
            return ScalarNode(f"{TAG_PREFIX}str", node.value, node.start_mark, node.end_mark, comment=node.comment)
        return node


def create_yaml(mode: Literal["safe", "rt"]) -> YAML:
    """Return a parser that builds plain data ("safe"), or a round-trip document with its comments ("rt")."""
    yaml = YAML(typ=mode, pure=True)
    yaml.Composer = _StringKeyComposer
    return yaml


def parse_yaml(text: str) -> Any:
    """Return `text` as plain data, or None if it has no content. Raises one of `YAML_ERRORS` if it is invalid."""
    return create_yaml("safe").load(replace_separator_tabs(text))


def replace_separator_tabs(text: str) -> str:
    """Replace each tab that is not indentation with a space. YAML allows such tabs, but ruamel.yaml rejects them."""
    return re.sub(r"(?<![^\r\n])([ \t]*[^\s#])|\t", lambda match: match[1] or " ", text)
