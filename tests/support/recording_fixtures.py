"""Synthetic recordings through a random medium, and per-pixel GGS 2-1 in numpy as an independent baseline."""

import numpy as np


def create_matrix(input_side=4, frame_shape=(8, 8), band=None, seed=0):
    """Return a (pixels, inputs) matrix. `band` is the field bandwidth in cycles per pixel, or None for white noise."""
    rng, (height, width) = np.random.default_rng(seed), frame_shape
    fields = rng.normal(size=(input_side**2, 2 * height, 2 * width, 2)) @ [1, 1j]
    if band:
        fields = np.fft.ifft2(
            fields * (np.hypot(np.fft.fftfreq(2 * height)[:, None], np.fft.fftfreq(2 * width)) < band)
        )
    matrix = fields[:, :height, :width].reshape(input_side**2, -1).T
    return matrix / np.sqrt(np.square(np.abs(matrix)).sum(1).mean())


def create_two_polarisation_arrays(layout):
    """Return the arrays of a matrix file, and their (output polarisation, 6, 6, input polarisation, 16) matrix.

    With `layout` "vectorial", each mode has both polarisations. With "blocks", each has one, on shared profiles.
    """
    rng = np.random.default_rng(0)
    matrix_shape = (6, 6) if layout == "vectorial" else (12, 12)
    shapes = ((6, 2, 4, 4), (6, 2, 6, 6)) if layout == "vectorial" else ((6, 16), (6, 36))
    tm, modes_in, modes_out = (rng.normal(size=(*shape, 2)) @ [1, 1j] for shape in (matrix_shape, *shapes))
    if layout == "vectorial":
        matrix = np.einsum("opyx,oi,iqvu->pyxqvu", modes_out, tm, modes_in)
    else:
        matrix = np.einsum("ox,poqi,in->pxqn", modes_out.conj(), tm.reshape(2, 6, 2, 6), modes_in)
    return {"tm": tm, "modes_in": modes_in, "modes_out": modes_out}, matrix.reshape(2, 6, 6, 2, 16)


def add_polariser_mosaic(first, second, frame_shape):
    """Return the matrix behind analysers at 0°, 45°, 90° and 135°, from the matrices of two polarisations."""
    angles = np.tile(np.radians([[90, 45], [135, 0]]), (frame_shape[0] // 2, frame_shape[1] // 2)).reshape(-1, 1)
    return first * np.cos(angles) + second * np.sin(angles)


def compute_intensity(matrix, masks, frame_shape=(8, 8)):
    """Return the noise-free frames |`matrix` · exp(i `masks`)|²."""
    return np.square(np.abs(np.exp(1j * masks).reshape(len(masks), -1) @ matrix.T)).reshape(-1, *frame_shape)


def record_frames(matrix, count, frame_shape=(8, 8), seed=1, gain=1, response=lambda masks: masks):
    """Return `count` random masks in radians, and their frames with shot noise."""
    rng, side = np.random.default_rng(seed), int(matrix.shape[1] ** 0.5)
    masks = (rng.integers(256, size=(count, side, side)) * (2 * np.pi / 256)).astype(np.float32)
    return masks, rng.poisson(1000 * gain * compute_intensity(matrix, response(masks), frame_shape)).astype(np.float32)


def correlate_speckle(first, second):
    """Return the correlation of two frame stacks, after subtracting the mean frame of each."""
    first, second = (np.float64(frames - frames.mean(0)).ravel() for frames in (first, second))
    return first @ second / np.linalg.norm(first) / np.linalg.norm(second)


def predict_by_ggs(masks, frames, test_masks):
    """Fit a matrix to `masks` and `frames` by GGS 2-1, and return its predicted frames for `test_masks`."""
    inputs, test_inputs = (np.exp(1j * np.pad(m.reshape(len(m), -1), ((0, 0), (0, 1)))) for m in (masks, test_masks))
    intensity, inverse = frames.reshape(len(frames), -1), np.linalg.pinv(inputs)
    matrix = inverse @ np.sqrt(intensity)
    for step in range(100):
        fields = inputs @ matrix
        matrix = inverse @ (fields / (np.abs(fields) + 1e-12) * (intensity if step < 80 else np.sqrt(intensity)))
    return np.square(np.abs(test_inputs @ matrix)).reshape(-1, *frames.shape[1:])
