"""Render the targets `text:WORDS` and `spots:COUNT` or `spots:Y,X;Y,X`."""

import math
import unicodedata
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont, ImageOps

from app.errors import LabError
from drivers.types import Real

MAX_CHARACTERS = 60
MAX_SPOTS = 100
FONT_SIZE_PX = 128
SPOT_IMAGE_SIDE = 256
MAX_SPOT_FWHM = 0.16  # in core radii: about the finest detail that a fiber with 200 modes resolves
Positions = NDArray[np.float64]  # (N, 2) y (down) and x (right), in core radii


def render_text(text: str) -> tuple[str, NDArray[np.uint8]]:
    """Return a target name, and `text` drawn in white on black and cropped to its bounding box.

    Raises LabError if `text` is empty, too long, or has a character that cannot be drawn.
    """
    normalized = unicodedata.normalize("NFC", text).replace("\\n", "\n").replace("\t", " ")
    lines = [line.strip() for line in normalized.strip().splitlines()]
    content = "\n".join(lines)
    if len(content) > MAX_CHARACTERS:
        raise LabError(f"The text has {len(content):,} characters, and the limit is {MAX_CHARACTERS}.")
    font = _load_font()
    if unsupported := [character for character in dict.fromkeys("".join(lines)) if not _can_draw(font, character)]:
        examples = ", ".join(c if c.isprintable() else f"U+{ord(c):04X}" for c in unsupported[:5])
        raise LabError(f"The text cannot be drawn with {examples}. Save it as an image in another program instead.")
    # The margin of one font size leaves space for accents and overhanging glyphs.
    width = max((font.getlength(line) for line in lines), default=0)
    canvas = Image.new("L", (math.ceil(width) + 2 * FONT_SIZE_PX, (len(lines) + 2) * FONT_SIZE_PX * 9 // 8))
    origin = FONT_SIZE_PX, FONT_SIZE_PX
    ImageDraw.Draw(canvas).text(origin, content, 255, font, spacing=FONT_SIZE_PX // 6, align="center")
    if not (bounding_box := canvas.getbbox()):
        raise LabError("The text is empty.")
    # Without a dark border, the letter I would be a uniform image, which is rejected as blank.
    return f"text: {' '.join(content.split())}", np.asarray(ImageOps.expand(canvas.crop(bounding_box), 1))


def render_spots(specification: str) -> tuple[str, Real]:
    """Return a target name, and an image of the core with Gaussian spots.

    `specification` is a count of evenly distributed spots, or positions Y,X;Y,X in core radii. Raises LabError if it is
    malformed or out of range.
    """
    specification = "".join(specification.split()).replace("−", "-")
    try:
        pairs = [pair.split(",") for pair in specification.split(";") if pair] if "," in specification else []
        coordinates = [(float(y), float(x)) for y, x in pairs]
        count = len(coordinates) or int(specification)
    except ValueError:
        advice = "Give a count, such as 7, or positions as y,x in core radii, such as 0,0.5;-0.5,0."
        raise LabError(f"Cannot read the spots '{specification}'. {advice}") from None
    if not 1 <= count <= MAX_SPOTS:
        raise LabError(f"A target can have 1 to {MAX_SPOTS} spots, not {count:,}.")
    for y, x in coordinates:
        if not math.hypot(y, x) <= 1:
            raise LabError(f"The spot at {y:g},{x:g} is outside the core, whose radius is 1.")
    positions = np.array(coordinates) if coordinates else _distribute_spots(count)
    width = float(np.clip(_compute_min_distance(positions) / 2.5, MAX_SPOT_FWHM / 4, MAX_SPOT_FWHM))
    axis = (np.arange(SPOT_IMAGE_SIDE) + 0.5) * 2 / SPOT_IMAGE_SIDE - 1
    profiles = 0.5 ** ((2 * (axis - positions[..., None]) / width) ** 2)
    return f"spots: {specification}", (profiles[:, 0].T @ profiles[:, 1]).astype(np.float32)


def _load_font() -> ImageFont.FreeTypeFont:
    """Load Matplotlib's copy of DejaVu Sans Bold, without the cost of importing Matplotlib."""
    spec = find_spec("matplotlib")
    assert spec
    assert spec.origin
    path = Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans-Bold.ttf"
    return ImageFont.truetype(path, FONT_SIZE_PX, layout_engine=ImageFont.Layout.BASIC)


def _can_draw(font: ImageFont.FreeTypeFont, character: str) -> bool:
    """Return whether `font` has a glyph for `character`, by comparison with its placeholder for missing glyphs.

    Control characters are rejected, and so are right-to-left scripts, which would be drawn in reverse order.
    """
    if unicodedata.category(character) in ("Cc", "Cs") or unicodedata.bidirectional(character) in ("R", "AL"):
        return False
    glyph, placeholder = font.getmask(character), font.getmask("\U0010ffff")
    return bool(glyph.size != placeholder.size or bytes(glyph) != bytes(placeholder))


def _distribute_spots(count: int) -> Positions:
    """Arrange `count` spots on the concentric rings, with or without a central spot, that maximise their separation."""
    if count == 1:
        return np.zeros((1, 2))
    candidates = []
    for ring_count in range(1, 7):
        for centre_count in (0, 1):
            radii = np.arange(ring_count) + (1.0 if centre_count else 0.6)
            radii *= float(np.clip(1 - count**-0.5, 0.5, 0.85)) / radii[-1]
            counts = np.diff(np.rint((count - centre_count) * radii.cumsum() / radii.sum()), prepend=0)
            circles = [r * np.exp(2j * np.pi * np.arange(n) / n) for r, n in zip(radii, counts, strict=True) if n]
            points = np.concatenate([np.zeros(centre_count), *circles])
            candidates.append(np.stack([-points.real, points.imag], 1))
    return max(candidates, key=lambda positions: round(_compute_min_distance(positions), 9))


def _compute_min_distance(positions: Positions) -> float:
    """Return the smallest non-zero distance between `positions`, or the core's diameter of 2 if there is none."""
    distances = np.linalg.norm(positions[:, None] - positions, axis=2)
    return float(distances[distances > 0].min(initial=2))
