"""The demo's figure of targets, masks and camera frames."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from app.atomic import write_atomically
from app.files.runs.reader import RunReader

TILE_PX, GAP_PX, LEFT_MARGIN_PX, TOP_MARGIN_PX = 150, 6, 80, 36
PITCH_PX, MAX_TARGET_COUNT = TILE_PX + GAP_PX, 10


def save_projection_figure(path: Path, title: str, reader: RunReader) -> None:
    """Write a PNG to `path` with a column for each of the first targets of the latest control step, and its r."""
    assert reader.manifest.bench
    (step, result), max_mask_value = reader.control(), reader.manifest.bench.renderer.max_mask_value
    correlations = reader.scores(step, result.round)["measured_correlation"][:MAX_TARGET_COUNT]
    captures = [reader.shot(step, result.round, index) for index in range(len(correlations))]
    targets, masks, frames = zip(*((capture.target, capture.mask, capture.frame) for capture in captures), strict=True)
    image = Image.new("L", (max(LEFT_MARGIN_PX + len(targets) * PITCH_PX, 800), TOP_MARGIN_PX + 3 * PITCH_PX + 26), 32)
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(16)
    draw.text((GAP_PX, 8), title, 235, font)
    for row, (label, tiles) in enumerate({"Target": targets, "Mask": masks, "Camera": frames}.items()):
        y = TOP_MARGIN_PX + row * PITCH_PX
        draw.text((GAP_PX, y + TILE_PX // 2), label, 235, font, "lm")
        for column, values in enumerate(tiles):
            white_level = max_mask_value if tiles is masks else max(float(values.max()), 1e-30)
            tile = Image.fromarray((255 * (values / white_level).clip(0, 1)).astype(np.uint8))
            width, height = (max(1, TILE_PX * side // max(tile.size)) for side in tile.size)
            image.paste(tile.resize((width, height), Image.Resampling.NEAREST), (LEFT_MARGIN_PX + column * PITCH_PX, y))
    for column, correlation in enumerate(correlations):
        x = LEFT_MARGIN_PX + column * PITCH_PX + TILE_PX // 2
        draw.text((x, image.height - 6), f"r = {correlation:.3f}", 235, font, "mb")
    with write_atomically(path) as stream:
        image.save(stream, "png")
