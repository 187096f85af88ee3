"""Decode the bytes of a GenTL buffer to counts with a known full scale."""

import re
from typing import Any

import numpy as np

from drivers.camera.genicam.features import CameraFeatures
from drivers.camera.genicam.harvesters_wrapper import gentl, get_gentl_property, pfnc
from drivers.camera.settings import PACKED_FORMATS, PIXEL_FORMATS
from drivers.types import BenchError, RawCounts, Shape

PACKED_GROUP_BYTES = 15  # contains a whole number of pixels in every packed format
BYTE_ORDER_FEATURE = "pgrPixelBigEndian"
BYTE_ORDER_ROW_COUNT = 32  # rows of each frame that are sampled to infer the byte order
CONVERTER_DEPTH_FEATURES = ("AdcBitDepth", "SensorBitDepth")


def get_buffer_format(buffer: Any, expected: str) -> str:
    """Return the buffer's pixel format, which may differ from the `expected` one. Raise if it is unsupported."""
    code = get_gentl_property(buffer, "pixel_format", pfnc.dict_by_names[expected])
    name: str = pfnc.dict_by_ints.get(code, hex(code))
    if name not in PIXEL_FORMATS:
        raise BenchError(f"The camera sends {name} when it is set to {expected}. Choose another pixel_format.")
    return name


class ByteOrderDecoder:
    """Decodes 16-bit pixels as big-endian if the producer reports that, and otherwise as little-endian.

    A producer can miss that a camera with BYTE_ORDER_FEATURE is big-endian, so there the order is inferred from all
    frames so far. The wrong order puts the noise in the high byte, which increases the differences of adjacent pixels.
    """

    def __init__(self, features: CameraFeatures) -> None:
        self._is_ambiguous = features.is_available(BYTE_ORDER_FEATURE)
        self._variation = {">u2": 0, "<u2": 0}  # a tie gives the first

    def decode_pixels(self, buffer: Any, data: Any, shape: Shape) -> Any:
        """Return (H, W) counts from the uint8 `data` of `buffer`, which has two bytes for each pixel of `shape`."""
        data = data.reshape(shape[0], -1)
        if get_gentl_property(buffer, "pixel_endianness", None) == gentl.PIXELENDIANNESS_IDS.PIXELENDIANNESS_BIG:
            return data.view(">u2")
        if not self._is_ambiguous:
            return data.view("<u2")
        rows = data[:: -(-shape[0] // BYTE_ORDER_ROW_COUNT)]
        for dtype in self._variation:
            self._variation[dtype] += int(np.abs(np.diff(rows.view(dtype).astype(np.int64))).sum())
        return data.view(min(self._variation, key=self._variation.__getitem__))


def unpack_frame(buffer: Any, name: str, shape: Shape, byte_order: ByteOrderDecoder) -> RawCounts:
    """Return the (H, W) counts of a `buffer` in the pixel format `name`.

    The result is a copy, because the producer reuses the buffer. harvesters' own decoding would keep the row padding.
    """
    height, width = shape
    size = get_gentl_property(buffer, "width", width), get_gentl_property(buffer, "height", height)
    if size != (width, height):
        raise BenchError(f"The camera sent {size[0]} × {size[1]} pixels for {width} × {height}. Choose another roi.")
    padding, offset = get_gentl_property(buffer, "padding_x", 0), get_gentl_property(buffer, "image_offset", 0)
    rows, row_px = shape if padding else (1, height * width)  # without padding, packing continues across rows
    stored_bits = pfnc.dict_by_names[name] >> 16 & 0xFF
    row_bytes = -(-row_px * stored_bits // 8)
    frame_bytes = offset + rows * (row_bytes + padding) - padding
    filled_bytes = get_gentl_property(buffer, "size_filled", len(buffer.raw_buffer))
    if filled_bytes < frame_bytes:
        cause = f"The camera sent {filled_bytes} bytes for a {name} frame of {frame_bytes}."
        raise BenchError(f"{cause} Choose another pixel_format.")
    data: Any = np.ndarray((rows, row_bytes), np.uint8, buffer.raw_buffer, offset, (row_bytes + padding, 1))
    if name in PACKED_FORMATS:
        groups = np.pad(data, ((0, 0), (0, -row_bytes % PACKED_GROUP_BYTES)))
        data = pfnc.Dictionary.get_proxy(name).expand(groups.ravel()).reshape(rows, -1)[:, :row_px]
    elif stored_bits == 16:
        data = byte_order.decode_pixels(buffer, data, shape)
    return np.array(data, np.uint16, order="C").reshape(shape)


def parse_bit_depth(name: object) -> int:
    """Return the bit depth in a `name` such as Mono12p or Bpp10, or 0 if it contains no number."""
    return int(match[0]) if (match := re.search(r"\d+", str(name))) else 0


class BitDepthScaler:
    """Scales frames to 0 … `full_scale`, which depends only on the settings and so is the same in every session."""

    def __init__(self, features: CameraFeatures, pixel_format: str, bits: int | None) -> None:
        """`bits` is the configured depth. It overrides the depth from `pixel_format` and from the camera."""
        format_bits = parse_bit_depth(pixel_format)
        if bits and bits > format_bits:
            raise BenchError(f"bits is {bits}, but the camera sends {pixel_format}. Lower bits or remove it.")
        reported_bits = int(features.get_value("PixelDynamicRangeMax", 0)).bit_length()
        self._bits = bits or (reported_bits if 8 <= reported_bits < format_bits else format_bits)
        self._unused_bits, self._bits_set = format_bits - self._bits, 0
        self.full_scale: int = 2**self._bits - 1
        converter_bits = max(parse_bit_depth(features.get_value(name)) for name in CONVERTER_DEPTH_FEATURES)
        if not bits and not self._unused_bits and 8 <= converter_bits < format_bits:
            # The data is MSB-aligned. Digital gain may use the low bits, so the maximum is reduced instead of shifted.
            self.full_scale -= 2 ** (format_bits - converter_bits) - 1

    def scale_frame(self, frame: RawCounts) -> RawCounts:
        """Scale `frame` in place. The bits set in all frames so far show whether the data is MSB- or LSB-aligned."""
        self._bits_set |= int(np.bitwise_or.reduce(frame, axis=None))
        shift = 0 if self._bits_set % 2**self._unused_bits else self._unused_bits
        if self._bits_set >> shift >> self._bits:
            raise BenchError(f"The camera's counts have more than {self._bits} bits. Correct bits or pixel_format.")
        if shift:
            frame >>= shift
        elif self._bits_set > self.full_scale:
            np.minimum(frame, self.full_scale, out=frame)
        return frame
