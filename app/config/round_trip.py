"""Update the text of a config with ruamel.yaml's round-trip mode, which keeps comments, key order and quotes.

All text in this module has LF line endings.
"""

import io
import re
from collections import Counter
from typing import Any

from ruamel.yaml.comments import CommentedMap, CommentedSeq

from app.config.yaml_parser import TAG_PREFIX, create_yaml, replace_separator_tabs

ARCHIVE_HEADER = "# Earlier settings, which are not in use:"
MAX_LINE_LENGTH = 4096  # high enough that ruamel.yaml never folds a path across lines
_COMMENT_OR_STRING = re.compile(r"""(?<!\S)(#.*)|(?<![^\s:\[{,])(?:'(?:[^'\n]|'')*'|"(?:[^"\\\n]|\\.)*")""")
_DOCUMENT_END = re.compile(r"(?m)^\.\.\.(?: +|$)")
_PREAMBLE = re.compile(r"(?: *(?:#.*|--- *)?\n)*")  # blank lines, comments and the document marker
# The bench section, then the blank lines and comments after it. Without such a section it matches the end of the text.
_BENCH_SECTION = re.compile(r"(?m)(?:^bench:.*\n(?:(?: *(?:#.*)?\n)* +[^\s#].*\n)*|\Z)(?P<trailer>(?: *(?:#.*)?\n)*)")

YamlMapping = dict[Any, Any]


def is_same_data(first: Any, second: Any) -> bool:
    """Return whether two parsed values are equal. Unlike with ==, true differs from 1."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(is_same_data(value, second[key]) for key, value in first.items())
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(is_same_data, first, second))
    return first is second or (first == second and isinstance(first, bool) == isinstance(second, bool))


def update_yaml_text(text: str, old: YamlMapping, new: YamlMapping, *, archive_bench: bool) -> str:
    """Return `text`, which parses to `old`, changed to parse to `new`.

    With `archive_bench`, the old bench section is kept as a comment below the new one. A comment that ruamel.yaml
    drops, such as that of a deleted key, also moves there. An anchor can make a change affect other keys, so the
    caller must parse and compare the result.
    """
    # ruamel.yaml attaches the comments before the first key and after a section to neighboring values, and would
    # move or drop them with those. They therefore bypass it.
    text = _DOCUMENT_END.sub("", replace_separator_tabs(text)).removesuffix("\n") + "\n"
    preamble = match[0] if (match := _PREAMBLE.match(text)) else ""
    head, trailer, tail = _split_after_bench(text.removeprefix(preamble))
    yaml = create_yaml("rt")
    yaml.preserve_quotes = True
    document = yaml.load(head + tail) or CommentedMap()
    indent = len(match[1]) if (match := re.search(r"(?m)^\w+:(?: +#.*)?\n( +)\w", text)) else 2

    old_section = ""
    if archive_bench:
        old_section = _dump_yaml({"bench": document["bench"]}, indent)
        document["bench"], old = _to_node(new["bench"]), old | {"bench": new["bench"]}
    _update_mapping(document, old, new)
    updated = _dump_yaml(document, indent)

    dropped_comments = _count_comments(head + tail) - _count_comments(updated + old_section)
    archive = format_archive(old_section, text) if archive_bench else ""
    new_head, new_trailer, new_tail = _split_after_bench(updated)
    return "".join([preamble, new_head, *dropped_comments.elements(), archive, new_trailer, trailer, new_tail])


def format_archive(section: str | YamlMapping, destination_text: str) -> str:
    """Return `section` as comment lines under `ARCHIVE_HEADER`, or "" if `destination_text` already contains them."""
    lines = (section if isinstance(section, str) else _dump_yaml(_to_node(section))).splitlines()
    archive = f"\n{ARCHIVE_HEADER}\n" + "".join(f"# {line}".rstrip() + "\n" for line in lines)
    return "" if re.search(re.escape(archive) + "(?!#  )", destination_text) else archive


def _split_after_bench(text: str) -> tuple[str, str, str]:
    """Return the text up to the bench section's last value, the blank and comment lines after that, and the rest."""
    match = _BENCH_SECTION.search(text)
    assert match
    return text[: match.start("trailer")], match["trailer"], text[match.end() :]


def _update_mapping(node: CommentedMap, old: YamlMapping, new: YamlMapping) -> None:
    """Apply the differences between `old` and `new` to `node`, and leave its other entries untouched."""
    for key in old.keys() - new.keys():
        del node[key]
    for key, value in new.items():
        if key in old and is_same_data(old[key], value):
            continue
        if value and isinstance(value, dict) and isinstance(old.get(key), dict) and old[key]:
            _update_mapping(node[key], old[key], value)
        else:
            node.update(_to_node({key: value}))


def _to_node(value: Any) -> Any:
    """Convert plain data for dumping: lists on one line, and a wavelength key such as 532.0 as 532."""
    if isinstance(value, dict):
        keys = (int(key) if isinstance(key, float) and key.is_integer() else key for key in value)
        return CommentedMap(zip(keys, map(_to_node, value.values()), strict=True))
    if isinstance(value, list):
        value = CommentedSeq(map(_to_node, value))
        value.fa.set_flow_style()
    return value


def _dump_yaml(document: YamlMapping, indent: int = 2) -> str:
    yaml, stream = create_yaml("rt"), io.StringIO()
    yaml.width = MAX_LINE_LENGTH
    yaml.indent(mapping=indent)
    yaml.representer.yaml_representers = yaml.representer.yaml_representers | {
        type(None): lambda representer, _: representer.represent_scalar(f"{TAG_PREFIX}null", "null")  # not empty
    }
    yaml.dump(document, stream)
    return stream.getvalue()


def _count_comments(text: str) -> Counter[str]:
    """Count the comments in `text`, each as a line of its own."""
    return Counter(f"{comment.rstrip()}\n" for comment in _COMMENT_OR_STRING.findall(text) if comment)
