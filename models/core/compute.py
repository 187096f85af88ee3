"""Compute device and precision, progress reporting, cancellation, and complex arithmetic on real tensors.

A "split" tensor is the real (2, ...) stack of the real and imaginary parts of a complex one.
"""

import contextlib
import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Protocol, TypeVar, cast

import torch
from torch import Tensor

T = TypeVar("T")
# Default values per chunk. Small chunks stay in a CPU's cache, and large ones need fewer GPU kernel launches.
DEFAULT_CHUNK_VALUES = {"cpu": 2**21, "cuda": 2**26}
MIN_CHUNK_VALUES = 2**16


class ProgressCallback(Protocol):
    """Receives the progress of a long computation. It may raise an exception to cancel the computation."""

    def __call__(self, done: float | None = None, loss: Tensor | None = None) -> None:
        """Report the completed fraction `done`, from 0 to 1, and the current `loss`. Both are optional.

        `loss` stays on its device, because reading it would synchronise with the GPU at every step.
        """


def ignore_progress(done: float | None = None, loss: Tensor | None = None) -> None:
    """Discard a progress report. This is the `ProgressCallback` of callers that need none."""


def scale_progress(progress: ProgressCallback, start: float, end: float) -> ProgressCallback:
    """Return a callback that maps a subtask's progress from 0 to 1 onto `start` to `end` of `progress`."""
    return lambda done=None, loss=None: progress(None if done is None else start + done * (end - start), loss)


def run_cancellable(function: Callable[[], T], progress: ProgressCallback) -> T:
    """Return `function()`, which runs in a background thread while `progress` is polled every 0.1 s.

    If `progress` raises, the exception propagates. `function` then runs to completion and its result is discarded.
    """
    executor = ThreadPoolExecutor(1)
    future = executor.submit(function)
    # The thread must end. While its OpenMP team exceeds the free cores, each later operation takes about 25 µs longer.
    executor.shutdown(wait=False)
    while not wait([future], 0.1).done:
        progress()
    return future.result()


class ComputeContext:
    """The device, the precision and the chunk size of a Model's computations."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        """`dtype` is the precision of large matrix products. Sums and weights stay in float32."""
        self.device, self.dtype = device, dtype
        self.chunk_values = DEFAULT_CHUNK_VALUES[device.type]
        # Freeing a block of this size raises glibc's mmap threshold. Smaller blocks are then reused without new page
        # faults, which can otherwise take a third of the time.
        torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")

    @staticmethod
    def from_names(device: str = "auto", precision: str = "auto") -> "ComputeContext":
        """Return the context for a torch `device` name and a `precision` of "float32" or "bfloat16".

        With "auto", the device is CUDA if it is available, and the precision is the faster one.
        """
        torch_device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device == "auto" else device)
        is_bfloat16 = _is_bfloat16_faster(torch_device) if precision == "auto" else precision == "bfloat16"
        return ComputeContext(torch_device, torch.bfloat16 if is_bfloat16 else torch.float32)

    def split_rows(self, row_count: int, width: int) -> list[slice]:
        """Return near-equal slices of `row_count` rows of `width` values, of about `chunk_values` values each."""
        chunk_count = min(row_count, -(-row_count * width // self.chunk_values))
        return [slice(i * row_count // chunk_count, (i + 1) * row_count // chunk_count) for i in range(chunk_count)]

    def retry_on_out_of_memory(self, function: Callable[[], T]) -> T:
        """Return `function()`. After a GPU out-of-memory error, divide `chunk_values` by 8 and call it again."""
        while self.chunk_values > MIN_CHUNK_VALUES:
            with contextlib.suppress(torch.OutOfMemoryError):
                return function()
            self.chunk_values //= 8
        return function()


@functools.cache
def _is_bfloat16_faster(device: torch.device) -> bool:
    """Time both precisions on a CPU, because many only emulate bfloat16, far slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))

    def time_products(dtype: torch.dtype, product_count: int) -> float:
        matrix = torch.ones(384, 384, dtype=dtype, device=device)
        start = time.thread_time()
        for _ in range(product_count):
            matrix @ matrix
        return time.thread_time() - start

    float32_s = min(time_products(torch.float32, 8) for _ in range(3))
    # Test one product first: the full measurement would take a second if bfloat16 is emulated.
    is_emulated = all(time_products(torch.bfloat16, 1) > float32_s > 0 for _ in range(2))
    return not is_emulated and min(time_products(torch.bfloat16, 8) for _ in range(3)) < 0.8 * float32_s


def sample_normal(*shape: int, seed: int, device: torch.device) -> Tensor:
    """Return standard normal samples of `shape`. A `seed` gives the same values on every `device`."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu").to(device)


def split_complex(z: Tensor) -> Tensor:
    """Return the real (2, ...) form of complex `z`. Only real matrix products support reduced precision."""
    return torch.stack([z.real, z.imag])


def join_complex(pair: Tensor) -> Tensor:
    """Return the complex64 tensor of a split (2, ...) `pair`."""
    return torch.complex(pair[0].float(), pair[1].float())


def compute_squared_magnitude(pair: Tensor) -> Tensor:
    """Return |z|² of a split (2, ...) `pair`."""
    return (pair[0] * pair[0]).addcmul_(pair[1], pair[1])


def sum_channel_intensities(fields: Tensor) -> Tensor:
    """Return the (..., P) intensity of the split (2, ..., S, P) `fields` of S mutually incoherent channels."""
    return functools.reduce(torch.Tensor.add_, map(compute_squared_magnitude, fields.unbind(-2)))


def compute_norm(values: Tensor) -> Tensor:
    """Return the Frobenius norm of complex `values`. On a CPU, that of their real view is about 50 times faster."""
    return cast(Tensor, torch.linalg.vector_norm(torch.view_as_real(values)))


def compute_intensity(fields: Tensor) -> Tensor:
    """Return |z|² of complex `fields`."""
    return compute_squared_magnitude(split_complex(fields))
