"""Messages for common mistakes in the text of a config file."""

import re

from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

# Matches a comment or a quoted string. The group captures the content of double quotes.
_COMMENT_OR_STRING = re.compile(r"""(?<!\S)#.*|(?<![^\s:\[{,])(?:'[^']*'|"((?:[^"\\]|\\.)*\\?)")""")
# The escapes that programs write into YAML or JSON, which are therefore not mistakes.
_INTENDED_ESCAPE = re.compile(r'\\([\\/"]|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U[0-9a-fA-F]{8})')
_FILE_PATH = re.compile(r"([A-Za-z]:|\.\.?|~|\\)\\.*|.*\.[A-Za-z]\w{1,3}")
_DRIVE_PREFIX = re.compile(r"[A-Za-z]:\\(?!\\)")
_PATH_WITH_HASH = re.compile(r"""[^#]*: +[^\s'"#]*\\[^#]*?(?<!\.\w\w\w)(?<!\.\w\w) #[^\s\\][^\\]*\\""")
_CURLY_QUOTED_VALUE = re.compile(r"[^#:]*: +[“”„‘’]")


def find_ambiguous_yaml(text: str) -> str | None:
    """Describe the first line of `text` that YAML may accept but parse to an unintended value, or return None."""
    for line_number, line in enumerate(text.splitlines(), 1):
        for quoted in filter(None, _COMMENT_OR_STRING.findall(line)):
            has_stray_backslash = "\\" in _INTENDED_ESCAPE.sub("", quoted)
            if _DRIVE_PREFIX.match(quoted) or (_FILE_PATH.fullmatch(quoted) and has_stray_backslash):
                escaped = quoted.replace("'", "''")
                remedy = f"Write it in single quotes: '{escaped}'"
                cause = "has a Windows path in double quotes, where a backslash starts an escape such as \\n"
                return f"line {line_number} {cause}. {remedy}"
        if _PATH_WITH_HASH.match(line):
            return f"the # in line {line_number} starts a comment and truncates the path. Put it in single quotes"
        if _CURLY_QUOTED_VALUE.match(line):
            return f"line {line_number} has curly quotes, which would be part of the value. Use straight single quotes"
    return None


def describe_yaml_error(error: Exception, text: str) -> str:
    """Describe the parser's `error` with its line in `text`, and a remedy if the cause is a common one."""
    if isinstance(error, ReaderError):
        line_number = text.count("\n", 0, error.position) + 1
        return f"line {line_number} has a control character. Save it as plain text, with the encoding UTF-8"
    if not isinstance(error, MarkedYAMLError) or not error.problem_mark:
        return str(error)
    lacks_colon = "':'" in error.problem and error.context_mark
    line_number, lines = (error.context_mark if lacks_colon else error.problem_mark).line + 1, text.splitlines()
    line = "".join(lines[line_number - 1 : line_number])
    if re.match(r" *\t", line):
        return f"line {line_number} is indented with a tab. Indent with spaces"
    if nbsp_lines := [index for index, row in enumerate(lines[:line_number], 1) if "\xa0" in row.partition("#")[0]]:
        return f"line {nbsp_lines[-1]} has a non-breaking space, perhaps from a web page. Use a plain space"
    is_key_syntax_error = lacks_colon or "mapping values" in error.problem
    remedy = ". Write 'key: value', with a space after each colon, and indent a section's keys equally"
    return f"{error.problem}, at line {line_number}: {line.strip()[:60]!r}{remedy if is_key_syntax_error else ''}"


def suggest_value_fix(error_type: str, value: object) -> str:
    """Return a remedy for `value`, which failed validation with pydantic's `error_type`, or "" if there is none."""
    if error_type == "tuple_type":
        return "write its numbers in square brackets, such as [26, 26]"
    if error_type not in ("float_parsing", "int_parsing") or not isinstance(value, str):
        return ""
    if re.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+", value):
        return "write it with no comma between thousands, and a point before any decimals"
    if re.fullmatch(r"[-+]?\d+,\d+(e[-+]?\d+)?", value, re.IGNORECASE):
        return f"write it with a decimal point, as {value.replace(',', '.')}"
    if re.fullmatch(r"[-+\d.,e]*\d#.*", value):
        return "put a space before the # of a comment"
    if re.fullmatch(r"[-+\d.,]*\d ?[^\W\d]+", value):
        return "write the number alone, in the unit that ends the key's name"
    return ""
