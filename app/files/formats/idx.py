"""Read IDX files, the format of MNIST and EMNIST."""

import gzip
import re
import struct
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from app.files.formats.image_stack import ImageSequence, count_images_per_block
from app.files.formats.images import check_pixel_count
from drivers.types import AnyArray

FILE_PATTERNS = ["*idx3*", "*ubyte", "*ubyte.gz", "*.idx", "*.idx.gz"]
DTYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
GZIP_MAGIC = b"\x1f\x8b"
MAX_DEFLATE_RATIO = 1032  # the highest compression ratio that gzip can reach
TRUNCATED_MESSAGE = "it is truncated or corrupt: its header declares {:,} images of {} × {} pixels"


def is_image_file_name(name: str) -> bool:
    """Return whether `name` follows the naming of IDX image files, as opposed to label files."""
    name = name.lower()
    return bool(re.search(r"(idx3|ubyte|\.idx)[^.]*(\.gz)?$|idx3\.ubyte", name)) and not re.search("idx1|labels", name)


def is_emnist(name: str) -> bool:
    """Return whether the file `name` is from EMNIST, whose images are transposed. The header does not record this."""
    return bool(re.search(r"(?<![a-z])emnist", name.lower()))


def matches_header(head: bytes) -> bool:
    """Return whether the first four bytes `head` are those of an IDX file or a gzip file."""
    return head.startswith(GZIP_MAGIC) or _is_header(head)


def read_images(path: Path) -> Iterator[ImageSequence]:
    """Yield the image sequence of the IDX file `path`, which may be gzipped. Consume it before advancing.

    Raises ValueError if the file is not IDX, contains labels, or is truncated.
    """
    with path.open("rb") as file:
        is_compressed = file.peek(2).startswith(GZIP_MAGIC)  # a browser may decompress a file but keep its name
        with gzip.GzipFile(fileobj=file) if is_compressed else nullcontext(file) as stream:
            if not _is_header(head := stream.read(4)):
                raise ValueError("it is not an IDX file of images, such as MNIST's train-images-idx3-ubyte")
            if head[3] == 1 or (head[3] == 2 and "labels" in path.name.lower()):
                raise ValueError("it holds labels, not images. The images are in the file with 'images' in its name")
            if len(dimensions := stream.read(4 * head[3])) < 4 * head[3]:
                raise ValueError("it is truncated within its header")
            count, height, width = (1, *struct.unpack(f">{head[3]}I", dimensions))[-3:]
            dtype = np.dtype(DTYPES[head[2]])
            image_bytes = height * width * dtype.itemsize
            if not count * image_bytes:
                raise ValueError("it holds no images")
            file_bytes = path.stat().st_size
            if count * image_bytes > (file_bytes * MAX_DEFLATE_RATIO if is_compressed else file_bytes - file.tell()):
                raise ValueError(TRUNCATED_MESSAGE.format(count, height, width))
            check_pixel_count((height, width))

            def iter_blocks() -> Iterator[AnyArray]:
                for start in range(0, count, step := count_images_per_block(height, width)):
                    size = min(step, count - start) * image_bytes
                    if len(data := stream.read(size)) < size:
                        raise ValueError(TRUNCATED_MESSAGE.format(count, height, width))
                    planes = np.frombuffer(data, dtype).reshape(-1, height, width)
                    yield planes.swapaxes(1, 2) if is_emnist(path.name) else planes
                stream.read(1)  # makes gzip verify its checksum

            yield ImageSequence(path.name, count, iter_blocks(), image_bytes)


def _is_header(head: bytes) -> bool:
    return len(head) == 4 and head[:2] == b"\0\0" and head[2] in DTYPES and 1 <= head[3] <= 3
