"""The error for a source that can be read in several ways, one for each selector."""

from collections.abc import Mapping

from app.errors import LabError


class AmbiguousSourceError(LabError):
    """A source needs a selector. The window shows `question` as a dialog, and the command line appends `advice`.

    `choices` maps each selector to its meaning. `source_index` is the source's index in `load_targets`.
    """

    def __init__(self, question: str, choices: Mapping[str, str], advice: str) -> None:
        super().__init__(f"{question} {advice}")
        self.question, self.choices, self.source_index = question, choices, 0
