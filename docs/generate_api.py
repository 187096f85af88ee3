"""Generate docs/api.md from the docstrings of the public API: `python docs/generate_api.py`."""

import inspect
import re
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import get_args

import fiberpilot
from fiberpilot import Lab

PAGE_PATH = Path(__file__).with_name("api.md")
INTRODUCTION = """# Python API

Import every name on this page from the module `fiberpilot`. [Scripting](scripting.md) has an example, and
[Configuration](configuration.md) lists the keys of `Config`. `fiberpilot --version` prints the installed version.

`python docs/generate_api.py` generates this page from the docstrings. `help(Lab)` shows the same text."""
EVENTS_TEXT = """`Monitor(listener)` calls `listener(event)` on the step's thread. Its `stop()`, `pause()` and
`resume()` may be called from any thread. `Event` is the union of these types."""
RESULTS_TEXT = """In IPython and Jupyter, a result is displayed as the command line prints it. `model_dump()` returns
the fields of `--json`, which omit the arrays. [Commands](commands.md) explains the fields."""


def format_docstring(member):
    """Convert the Google-style docstring of `member` to Markdown."""
    text = re.sub(r"\n {8}", " ", inspect.getdoc(member))
    text = re.sub(
        r"^Returns:\n((?: {4}.*\n?)+)",
        lambda match: f"**Returns:** {' '.join(match[1].split())}\n",
        text,
        flags=re.MULTILINE,
    )
    text = re.sub(r"^(Args|Raises):$", r"**\1:**\n", text, flags=re.MULTILINE)
    return re.sub(r"^ {4}([*\w]+): ", r"- `\1`: ", text, flags=re.MULTILINE).strip()


def format_call(name, function):
    """Return the signature of `function` as a call of `name`, with defaults but without type annotations."""
    signature = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    return_type = getattr(signature.return_annotation, "__name__", None)
    suffix = f" -> {return_type}" if return_type in fiberpilot.__all__ else ""
    return f"`{name}{inspect.Signature(parameters)}{suffix}`"


def format_table(headings, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows))


def format_field_table(heading, types):
    """Return a table of the field names of each dataclass or pydantic model in `types`."""
    rows = []
    for name, value in types.items():
        field_names = [field.name for field in fields(value)] if is_dataclass(value) else value.model_fields
        rows.append((f"`{name}`", ", ".join(f"`{field_name}`" for field_name in field_names)))
    return format_table((heading, "fields"), rows)


def render_page():
    """Return the text of docs/api.md."""
    members = {name: getattr(Lab, name) for name in vars(Lab) if not name.startswith("_")}
    properties = [(f"`{name}`", member.__doc__) for name, member in members.items() if isinstance(member, property)]
    blocks = [INTRODUCTION, "## Lab", "`Lab(config=None)`", format_docstring(Lab)]
    blocks.append(format_table(("property", "meaning"), properties))
    for name, member in members.items():
        if callable(member):
            receiver = "Lab" if isinstance(vars(Lab)[name], staticmethod) else "lab"
            blocks += [f"### {name}", format_call(f"{receiver}.{name}", member), format_docstring(member)]

    exports = {name: getattr(fiberpilot, name) for name in sorted(fiberpilot.__all__)}
    classes = {name: value for name, value in exports.items() if inspect.isclass(value)}
    errors = [
        (f"`{name}`", f"`{value.__base__.__name__}`") for name, value in classes.items() if issubclass(value, Exception)
    ]
    results = {name: value for name, value in classes.items() if name.endswith("Result")}
    events = {name: value for name, value in classes.items() if value in get_args(fiberpilot.Event)}
    blocks += ["## Errors", format_table(("error", "base class"), errors)]
    blocks += ["## Events", EVENTS_TEXT, format_field_table("event", events)]
    blocks += ["## Results", RESULTS_TEXT, format_field_table("result", results)]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), "utf-8", newline="\n")
