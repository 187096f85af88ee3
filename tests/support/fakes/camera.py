"""A simulated camera behind a real GenApi node map, for the features that the simulated producers lack."""

import struct
from collections import deque
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from drivers.camera.genicam import driver, stream
from drivers.camera.genicam.harvesters_wrapper import genapi, gentl, pfnc
from drivers.camera.settings import GenICamSettings

HEADER = (
    '<RegisterDescription xmlns="http://www.genicam.org/GenApi/Version_1_1" ModelName="Fake" VendorName="Tests" '
    'StandardNameSpace="None" SchemaMajorVersion="1" SchemaMinorVersion="1" SchemaSubMinorVersion="0" '
    'MajorVersion="1" MinorVersion="0" SubMinorVersion="0" ProductGuid="00000000-0000-0000-0000-000000000001" '
    'VersionGuid="00000000-0000-0000-0000-000000000002">'
)
SELECTORS = ("AcquisitionStart", "FrameStart")


def create_node(node_type, value, *choices, locked_by=None, access="RW", cache="NoCache", **limits):
    """Return a node spec. `limits` are GenApi elements in schema order, and `locked_by` names an integer node."""
    return SimpleNamespace(
        node_type=node_type,
        value=value,
        choices=choices,
        locked_by=locked_by,
        access=access,
        cache=cache,
        limits=limits,
    )


def create_formula(expression, **variables):
    """Return a read-only numeric node, computed from the nodes that `variables` name."""
    return create_node("SwissKnife", 0, Formula=expression, **variables)


def create_enum(*choices, **options):
    """Return an enumeration node whose initial value is the first of `choices`."""
    return create_node("Enumeration", 0, *choices, **options)


def create_default_nodes():
    """Return the nodes of a 64 × 48 camera, with non-default values left by other software."""
    running = {"locked_by": "Running"}
    return {
        "Running": create_node("Integer", 0),
        "SensorWidth": create_node("Integer", 64),
        "SensorHeight": create_node("Integer", 48),
        "Width": create_node("Integer", 16, Min=8, pMax="WidthLimit", Inc=4, **running),
        "Height": create_node("Integer", 10, Min=8, pMax="HeightLimit", Inc=2, **running),
        "OffsetX": create_node("Integer", 40, Min=0, pMax="OffsetXLimit", Inc=4, **running),
        "OffsetY": create_node("Integer", 30, Min=0, pMax="OffsetYLimit", Inc=2, **running),
        "PixelFormat": create_enum("Mono8", "Mono12p", "Mono12", "Mono14p", "RGB8", **running),
        "AcquisitionMode": create_enum("SingleFrame", "Continuous", **running),
        "AcquisitionStop": create_node("Command", 0),
        "ExposureMode": create_enum("TriggerWidth", "Timed"),
        "ExposureAuto": create_enum("Continuous", "Off"),
        "ExposureTime": create_node(
            "Float", 1000.0, Min=20, Max=2_000_005, Inc=10, Unit="us", locked_by="ExposureAutoOn"
        ),
        "GainAuto": create_enum("Continuous", "Off"),
        "Gain": create_node("Float", 6.0, Min=0, Max=24, Unit="dB"),
        "Gamma": create_node("Float", 0.5, Min=0.25, Max=4),
        "LUTEnable": create_node("Boolean", 1),
        "AcquisitionFrameRateEnable": create_node("Boolean", 1),
        "TriggerSelector": create_enum(*SELECTORS),
        "TriggerMode": create_enum("Off", "On"),
        "TriggerSource": create_enum("Line1", "Software"),
        "TriggerSoftware": create_node("Command", 0),
    }


def _build_xml(nodes):
    formulas = {"ExposureAutoOn": ("ExposureAutoReg", "Running", "A = 0")} if "ExposureAuto" in nodes else {}
    for size, offset in [("Width", "OffsetX"), ("Height", "OffsetY")]:
        formulas[f"{size}Limit"] = (f"Sensor{size}", f"{offset}Reg", "A - B")
        formulas[f"{offset}Limit"] = (f"Sensor{size}", f"{size}Reg", "A - B")
    parts = [
        f'<IntSwissKnife Name="{name}"><pVariable Name="A">{a}</pVariable><pVariable Name="B">{b}</pVariable>'
        f"<Formula>{expression}</Formula></IntSwissKnife>"
        for name, (a, b, expression) in formulas.items()
    ]
    for index, (name, spec) in enumerate(nodes.items()):
        if spec.node_type == "Category":
            parts.append(f'<Category Name="{name}"/>')
            continue
        if spec.node_type == "SwissKnife":
            variables = "".join(
                f'<pVariable Name="{tag}">{value}Reg</pVariable>'
                for tag, value in spec.limits.items()
                if tag != "Formula"
            )
            parts.append(
                f'<SwissKnife Name="{name}">{variables}<Formula>{spec.limits["Formula"]}</Formula></SwissKnife>'
            )
            continue
        lock = f"<pIsLocked>{spec.locked_by}</pIsLocked>" if spec.locked_by else ""
        entries = "".join(f'<EnumEntry Name="{c}"><Value>{i}</Value></EnumEntry>' for i, c in enumerate(spec.choices))
        limits = {"CommandValue": 1} if spec.node_type == "Command" else spec.limits
        limits_xml = "".join(f"<{tag}>{value}</{tag}>" for tag, value in limits.items())
        register = "FloatReg" if spec.node_type == "Float" else "IntReg"
        parts.append(
            f'<{spec.node_type} Name="{name}">{lock}{entries}<pValue>{name}Reg</pValue>{limits_xml}</{spec.node_type}>'
            f'<{register} Name="{name}Reg"><Address>{8 * index}</Address><Length>8</Length>'
            f"<AccessMode>{spec.access}</AccessMode><pPort>Device</pPort><Cachable>{spec.cache}</Cachable>"
            f"<Endianess>LittleEndian</Endianess></{register}>"
        )
    return f'{HEADER}{"".join(parts)}<Port Name="Device"/></RegisterDescription>'


class _Port(genapi.AbstractPort):
    def __init__(self, device):
        super().__init__()
        self._device = device

    def get_access_mode(self):
        return genapi.EAccessMode.RW

    def is_open(self):
        return True

    def read(self, address, length):
        name, struct_format = self._access_register(address)
        return struct.pack(struct_format, self._device.registers[self._device.get_register_key(name)])

    def write(self, address, value):
        name, struct_format = self._access_register(address)
        self._device.handle_write(name, struct.unpack(struct_format, value)[0])

    def _access_register(self, address):
        self._device.access_count += 1
        if self._device.is_disconnected:
            raise gentl.IoException("the link is down")
        name, spec = list(self._device.nodes.items())[address // 8]
        return name, "<d" if spec.node_type == "Float" else "<q"


def pack_pixels(pixels, name):
    """Encode `pixels` in the pixel format `name`, independently of the driver."""
    pixels = [int(pixel) for pixel in pixels]
    if name.endswith("Packed"):
        low_bit_count = int(name[4:6]) - 8
        pairs = zip(pixels[::2], pixels[1::2], strict=True)
        return b"".join(
            bytes([a >> low_bit_count, a % 2**low_bit_count | b % 2**low_bit_count << 4, b >> low_bit_count])
            for a, b in pairs
        )
    bits = int(name[4:6]) if name.endswith("p") else 8 if name.endswith("8") else 16
    return sum(pixel << bits * i for i, pixel in enumerate(pixels)).to_bytes(-(-bits * len(pixels) // 8), "little")


class FakeDevice:
    """A fake of harvesters' ImageAcquirer. Pass a node as None to omit it."""

    num_buffers = 3

    def __init__(self, **nodes):
        self.nodes = {name: spec for name, spec in (create_default_nodes() | nodes).items() if spec}
        self.registers = {name: spec.value for name, spec in self.nodes.items()}
        self.registers |= {(name, i): 0 for name in ("TriggerMode", "TriggerSource") for i in range(len(SELECTORS))}
        self.scene = 100  # counts: a scalar, or an array of the sensor's shape
        self.padding, self.buffer_info, self.sent_format = 0, {}, None
        self.big_endian = False  # byte order of 16-bit pixels
        self.selected_by = {"TriggerMode": "TriggerSelector", "TriggerSource": "TriggerSelector"}
        self.ignored_nodes = set()  # writes to these nodes have no effect
        self.is_disconnected = self.is_free_running = False
        self.triggers_to_drop = self.incomplete_frame_count = 0  # each trigger or frame decrements its counter
        self.delays_s = deque()  # delivery delays of the next frames
        self.access_count = self.start_count = self.release_count = 0
        self.now_s = 0.0  # the driver's clock, which only waiting for frames advances
        self.exposures = []  # the exposure time of each frame
        self._pending_frames, self._streaming = deque(), False
        self._port, node_map = _Port(self), genapi.NodeMap()
        node_map.load_xml_from_string(_build_xml(self.nodes))
        node_map.connect(self._port, "Device")
        self.remote_device, self.data_streams = SimpleNamespace(node_map=node_map), [self]

    def open(self, monkeypatch, **settings):
        monkeypatch.setattr(driver, "connect_camera", self._connect)
        monkeypatch.setattr(stream, "time", SimpleNamespace(monotonic=lambda: self.now_s))
        return GenICamSettings(producer="fake.cti", **settings).open(Path())

    @contextmanager
    def _connect(self, producer, serial):
        try:
            yield self
        finally:
            self.release_count += 1

    def get_register_key(self, name):
        return (name, self.registers.get(self.selected_by[name], 1)) if name in self.selected_by else name

    def set_selected_values(self, name, selector, *values):
        """Give the node `name` one register for each entry of `selector`."""
        self.selected_by[name] = selector
        self.registers |= {(name, index): value for index, value in enumerate(values)}

    def __getitem__(self, name):
        spec, value = self.nodes[name], self.registers[self.get_register_key(name)]
        return spec.choices[value] if spec.choices else value

    def handle_write(self, name, value):
        if name == "AcquisitionStop":
            self.registers["Running"] = 0
        elif name == "TriggerSoftware":
            self.triggers_to_drop -= 1
            if self.triggers_to_drop < 0 and self._streaming and self.registers["TriggerSource", 1] == 1:
                self.expose_frame()
        elif name not in self.ignored_nodes:
            self.registers[self.get_register_key(name)] = value

    def expose_frame(self):
        if self.registers["TriggerMode", 0] or (self["AcquisitionMode"] == "SingleFrame" and self.exposures):
            return
        self.exposures.append(self.registers.get("ExposureTime"))
        name, sensor = self.sent_format or self["PixelFormat"], (self["SensorHeight"], self["SensorWidth"])
        image = np.broadcast_to(self.scene, sensor)[self["OffsetY"] :, self["OffsetX"] :]
        image = image[: self["Height"], : self["Width"]]
        if self.big_endian and name == "Mono16":
            image = image.astype(np.uint16).byteswap()
        rows = image if self.padding else [image.ravel()]
        raw = bytearray(b"".join(pack_pixels(row, name) + b"\xee" * self.padding for row in rows))
        info = {"height": len(image), "width": image.shape[1], "padding_x": self.padding, "size_filled": len(raw)}
        info |= {"pixel_format": pfnc.dict_by_names[name], "image_offset": 0} | self.buffer_info
        delivery_time_s = self.now_s + (self.delays_s.popleft() if self.delays_s else 0)
        self._pending_frames.append((delivery_time_s, SimpleNamespace(raw_buffer=raw, parent=self, **info)))

    @property
    def num_awaiting_delivery(self):
        return sum(delivery_time_s <= self.now_s for delivery_time_s, _ in self._pending_frames)

    def add_callback(self, event, callback):
        self._on_incomplete = callback

    def is_acquiring(self):
        return self._streaming

    def start(self):
        self._streaming, self.registers["Running"] = True, 1
        self.start_count += 1

    def stop(self):
        """Discard the delivered frames. Pending frames are delivered after the next start."""
        if self._streaming:
            self._streaming = False
            self.remote_device.node_map.AcquisitionStop.execute()
            while self._has_delivered_frame():
                self._pending_frames.popleft()
            if self._exposes_without_trigger():
                self.expose_frame()

    def try_fetch(self, *, timeout, is_raw):
        assert timeout > 0
        assert self._streaming
        self.now_s += 0.001
        if self._exposes_without_trigger() and not self._pending_frames and not self.is_disconnected:
            self.expose_frame()
        if not self._has_delivered_frame():
            self.now_s += timeout
            return None
        _, buffer = self._pending_frames.popleft()
        self.incomplete_frame_count -= 1
        return buffer if self.incomplete_frame_count < 0 else self._on_incomplete.emit(self)

    def queue_buffer(self, buffer):
        buffer.raw_buffer[:] = bytes(len(buffer.raw_buffer))

    def _has_delivered_frame(self):
        return self._pending_frames and self._pending_frames[0][0] <= self.now_s

    def _exposes_without_trigger(self):
        return self.is_free_running or not self.registers["TriggerMode", 1]
