"""The types that `load_targets` accepts and returns."""

from dataclasses import dataclass, field
from os import PathLike

from app.files.formats.image_stack import ImageStack
from app.files.layout import Layout
from drivers.types import AnyArray, Real, Shape


@dataclass(frozen=True, slots=True)
class Target:
    """One image to project. Use `dataclasses.replace` to give it another `layout`."""

    name: str
    image_stack: ImageStack = field(repr=False)
    index: int  # in `image_stack`
    layout: Layout = field(default=Layout())

    @property
    def image(self) -> Real:
        """The (h, w) intensity with a peak of 1, before the layout is applied. It is computed at each access."""
        return self.image_stack.get_intensity(self.index)

    @property
    def shape(self) -> Shape:
        """The (height, width) of `image`."""
        return self.image_stack.get_shape(self.index)

    @property
    def stack_id(self) -> int:
        """The identifier that the targets of one stack share. They are scaled by the same factor."""
        return self.image_stack.stack_id


TargetSource = str | PathLike[str] | AnyArray | Target


@dataclass
class TargetSet:
    """The result of `load_targets`."""

    targets: list[Target] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # a message for each file or image that could not be used
