"""The `genicam` camera driver, which uses harvesters and the vendor's GenTL producer."""

import threading
from contextlib import ExitStack, suppress
from pathlib import Path

from drivers.camera.genicam import configure
from drivers.camera.genicam.exposure import ExposureControl
from drivers.camera.genicam.features import CameraFeatures
from drivers.camera.genicam.gain import set_gain
from drivers.camera.genicam.harvesters_wrapper import wrap_camera_errors
from drivers.camera.genicam.pixel_formats import BitDepthScaler, ByteOrderDecoder, get_buffer_format, unpack_frame
from drivers.camera.genicam.producers import connect_camera
from drivers.camera.genicam.reset import reset_features
from drivers.camera.genicam.stream import FreeRunningStream, TriggeredStream
from drivers.camera.settings import GenICamSettings
from drivers.types import BenchError, RawCounts

CLOSE_GRACE_S = 5.0  # added to `timeout_s`, which may be shorter than a working camera takes to close


class GenICamCamera:
    """Implements ReportingCamera. Opening configures the camera for linear counts, and closing restores it."""

    def __init__(self, settings: GenICamSettings, config_directory: Path) -> None:
        self._settings, self._producer = settings, config_directory / settings.producer.expanduser()
        self._is_legacy = False
        self._connect()

    def _connect(self) -> None:
        self._exit_stack = ExitStack()
        self._is_closed = False
        self._previous_exposure_s = 0.0  # the last frame's exposure if it has since been changed, else 0
        self._requested_s = self._settings.exposure_s
        try:
            with wrap_camera_errors("The camera failed while it was being set up"):
                self._open_and_configure(self._settings)
        except BaseException:
            self.close()
            raise

    def _open_and_configure(self, settings: GenICamSettings) -> None:
        acquirer = self._exit_stack.enter_context(connect_camera(self._producer, settings.serial))
        features = CameraFeatures(acquirer.remote_device.node_map)
        self._exit_stack.callback(features.restore_values)
        # A killed program leaves acquisition running, which locks the settings.
        features.try_execute_command("AcquisitionStop")
        if not self._is_legacy:
            reset_features(features)
        configure.configure_linear_response(features)
        pixel_format = configure.set_pixel_format(features, settings.pixel_format, legacy=self._is_legacy)
        self._byte_order = ByteOrderDecoder(features)
        self._shape = configure.set_roi(features, settings.roi)
        gain = set_gain(features, settings, legacy=self._is_legacy)
        self._setup = {"pixel_format": pixel_format, **gain, **configure.get_recorded_features(features)}
        stream_type = TriggeredStream if configure.set_trigger(features, settings.trigger) else FreeRunningStream
        # The exposure is set last, because the other settings change its range.
        self._exposure = ExposureControl.from_features(features, settings.exposure_s)
        self._stream = stream_type(acquirer, features, settings.timeout_s)
        self._exit_stack.callback(self._stream.stop_acquisition)
        with self._stream.acquire_buffer(self.exposure_s or 0) as buffer:
            self._format = get_buffer_format(buffer, pixel_format)
            frame = unpack_frame(buffer, self._format, self._shape, self._byte_order)
        if settings.pixel_format not in (None, self._format):
            raise BenchError(f"The camera sends {self._format} when it is set to {pixel_format}. Remove pixel_format.")
        self._scaler = BitDepthScaler(features, self._format, settings.bits)
        self._scaler.scale_frame(frame)

    @property
    def full_scale(self) -> int:
        return self._scaler.full_scale

    @property
    def exposure_s(self) -> float | None:
        return self._exposure.exposure_s if self._exposure else None

    def get_setup(self) -> dict[str, str | float]:
        """Return the settings to record. They are empty only in legacy mode, like the record of a legacy run."""
        return {} if self._is_legacy else dict(self._setup)

    def set_legacy_mode(self, legacy: bool) -> None:
        """Reconnect if the mode changes.

        Legacy mode skips `reset_features`, leaves a gain of unknown unit unchanged, and always prefers Mono16.
        """
        if legacy != self._is_legacy:
            self._check_open()
            self.close()
            self._is_legacy = legacy
            self._connect()

    def set_exposure(self, exposure_s: float) -> float:
        self._check_open()
        if self._exposure is None:
            raise BenchError("The camera's exposure cannot be set.")
        if exposure_s not in (self._requested_s, self._exposure.exposure_s):
            previous_s, self._requested_s = self._exposure.exposure_s, None
            with wrap_camera_errors("Cannot set the camera's exposure"):
                if self._exposure.is_locked(exposure_s):
                    self._stream.stop_acquisition()
                self._exposure.set_exposure(exposure_s)
            self._requested_s = exposure_s
            if self._exposure.exposure_s != previous_s:
                self._previous_exposure_s = self._previous_exposure_s or previous_s
        return self._exposure.exposure_s

    def grab_frame(self) -> RawCounts:
        self._check_open()
        with wrap_camera_errors("Cannot read the camera"):
            if self._previous_exposure_s:  # some sensors apply a new exposure one frame late
                self._read_frame()
                self._previous_exposure_s = 0.0
            return self._scaler.scale_frame(self._read_frame())

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        # A producer can block indefinitely on a disconnected camera, so the release runs in a thread with a timeout.
        thread = threading.Thread(target=self._release_resources, name="camera-close", daemon=True)
        thread.start()
        thread.join(self._settings.timeout_s + CLOSE_GRACE_S)

    def _release_resources(self) -> None:
        with suppress(Exception):
            self._exit_stack.close()

    def _read_frame(self) -> RawCounts:
        with self._stream.acquire_buffer(max(self.exposure_s or 0, self._previous_exposure_s)) as buffer:
            return unpack_frame(buffer, self._format, self._shape, self._byte_order)

    def _check_open(self) -> None:
        if self._is_closed:  # the GenApi nodes have been freed, and accessing them could crash the process
            raise BenchError("The camera is closed. Connect again.")
