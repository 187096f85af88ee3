"""A camera's GenICam XML file on a memory port, with plausible register contents.

The file gives addresses and formulas, but no values. A second node map on the same memory, in which every register is
writable, takes the firmware's role: it fills in the read-only registers that hold capabilities and limits.
"""

import math
import re
import xml.etree.ElementTree as ElementTree
from contextlib import suppress

from drivers.camera.genicam.harvesters_wrapper import genapi

ERRORS = (genapi.GenericException, OverflowError)
REGISTER_TAGS = ("IntReg", "MaskedIntReg", "FloatReg", "StructEntry")
CONDITIONS = {"pIsImplemented": True, "pIsAvailable": True, "pIsLocked": False}
VALUE_TAGS = ("pValue", "pVariable", "pValueIndexed", "pValueDefault")
LIMIT_TAGS = {"inc": "pInc", "max": "pMax", "min": "pMin"}
LIMIT_REGISTER_NAME = re.compile(r"(Min|Max|Inc)(Fao|Reg)$")  # some files declare these as writable


class MemoryPort(genapi.AbstractPort):
    def __init__(self):
        super().__init__()
        self.memory = {}

    def is_open(self):
        return True

    def get_access_mode(self):
        return genapi.EAccessMode.RW

    def read(self, address, length):
        return bytes(self.memory.get(address + offset, 0) for offset in range(length))

    def write(self, address, value):
        self.memory.update(enumerate(value, address))


def get_tag(element):
    return element.tag.rpartition("}")[2]


class MemoryCamera:
    def __init__(self, path):
        text = path.read_text("utf-8", "ignore")
        self.xml = text[text.index("<RegisterDescription") :].rstrip("\0 \r\n")
        self.port = MemoryPort()
        root = ElementTree.fromstring(self.xml)
        named = (element for element in root.iter() if element.get("Name"))
        self._elements = {
            element.get("Name"): element
            for element in named
            if get_tag(element) not in ("EnumEntry", "pVariable", "Constant", "Expression")
        }
        self._read_only = self._find_read_only_registers(root)
        self._conditions = []  # (node name, expected truth value) that hold so far
        self._fitted = set()  # registers that hold a limit
        self.firmware = self.load_node_map(self._create_firmware_xml())

    def load_node_map(self, xml=None):
        """Return a node map for `xml`, by default the unmodified file that the driver sees."""
        node_map = genapi.NodeMap()
        node_map.load_xml_from_string(xml or self.xml)
        for name, element in self._elements.items():
            if get_tag(element) == "Port":
                node_map.connect(self.port, name)
        return node_map

    def has_feature(self, name):
        return name in self._elements and get_tag(self._elements[name]) != "Category"

    def get_value(self, name, attribute="value"):
        """Return `attribute` of the node `name`, or None if the node cannot be evaluated."""
        with suppress(*ERRORS):
            return getattr(self.firmware.get_node(name), attribute)
        return None

    def set_value(self, name, value):
        """Write `value` to the node `name`, and return whether the node accepted it."""
        node = self.firmware.get_node(name)
        with suppress(*ERRORS, TypeError):
            node.value = round(value) if isinstance(node, genapi.IInteger) else value
            return True
        return False

    def separate_register_blocks(self):
        """Give each read-only register that holds a base address its own block, as zeros would make them overlap."""
        pointers = [
            child.text for element in self._elements.values() for child in self._find_children(element, "pAddress")
        ]
        for index, name in enumerate(self._find_registers(pointers), 1):
            if self.get_value(name) == 0 and (self.get_value(name, "max") or 0) >= 2**31 - 1:
                self.set_value(name, 0x4000_0000 + index * 0x10_0000)

    def enable_feature(self, name, entry_names=None):
        """Make a feature and its entries (all, or `entry_names`) available and unlocked, by read-only registers."""
        elements = self._get_value_chain(name)
        limits = [child.text for element in elements for child in self._find_children(element, *LIMIT_TAGS.values())]
        elements += [self._elements[register] for register in self._find_registers(limits)]
        entries = self._find_children(self._elements[name], "EnumEntry")
        elements += [entry for entry in entries if entry_names is None or entry.get("Name") in entry_names]
        for element in elements:
            for child in self._find_children(element, *CONDITIONS):
                self._satisfy_condition(child.text, CONDITIONS[get_tag(child)])

    def fit_limits(self, name, **targets):
        """Bring a numeric feature's `inc`, `max` and `min` as near to `targets` as its read-only registers allow."""
        chain = self._get_value_chain(name)
        scales = [child.text for element in chain for child in self._find_children(element, "pVariable")]
        for register in self._find_registers(scales):
            if self.get_value(register) == 0:
                self.set_value(register, 1)
        is_inverted = any(
            slope.text == "Decreasing" for element in chain for slope in self._find_children(element, "Slope")
        )
        for attribute, tag in (LIMIT_TAGS | ({"max": "pMin", "min": "pMax"} if is_inverted else {})).items():
            limits = [child.text for element in chain for child in self._find_children(element, tag)]
            registers = [register for register in self._find_registers(limits) if register not in self._fitted]
            self._fitted.update(registers)
            target = targets[attribute]
            candidates = [
                1,
                0,
                *(target * 10.0**power for power in (0, -6, -3, -2, -1, 1, 2, 3)),
                16,
                256,
                4096,
                2**16,
                2**19,
                10**6,
            ]
            for register in registers:
                self.set_value(register, max(target, 1))
            for register in registers * 2:
                errors = {
                    value: self._get_limit_error(name, attribute, target)
                    for value in [self.get_value(register) or 0, *candidates]
                    if self.set_value(register, value)
                }
                self.set_value(register, min(errors, key=errors.get, default=0))

    def clear_selected_registers(self):
        """Clear the cached limits and conditions, because a selector change maps the nodes to other addresses."""
        self._fitted.clear()
        self._conditions.clear()

    def _get_limit_error(self, name, attribute, target):
        is_integer = isinstance(self.firmware.get_node(name), genapi.IInteger)
        if attribute == "inc" and not is_integer and not self.firmware.get_node(name).has_inc():
            attribute = "min"
        value = self.get_value(name, attribute)
        if value is None or not math.isfinite(value) or (target > 0 and value <= 0):
            return math.inf
        return abs(math.log(value / target)) if target > 0 else abs(value - target)

    def _satisfy_condition(self, name, expected):
        conditions = [(name, expected), *self._conditions]
        registers = [register for register in self._find_registers([name]) if register not in self._fitted]
        max_values = {register: self.get_value(register, "max") or 1 for register in registers}
        single_bits = (
            {register: 1 << bit} for bit in range(32) for register in registers if 1 << bit <= max_values[register]
        )
        for bits in [{}, *single_bits, dict.fromkeys(registers, 1), max_values]:
            snapshot = dict(self.port.memory)
            for register, mask in bits.items():
                self.set_value(register, int(self.get_value(register) or 0) | int(mask))
            if all(bool(self.get_value(node)) == value for node, value in conditions[: None if bits else 1]):
                self._conditions = list(dict.fromkeys(conditions))
                return
            self.port.memory = snapshot

    def _get_value_chain(self, name):
        element = self._elements[name]
        sources = self._find_children(element, "pValue", "pValueIndexed", "pValueDefault")
        return [element, *(item for source in sources for item in self._get_value_chain(source.text))]

    def _find_registers(self, names):
        """Return the read-only registers from which the values of the nodes `names` are computed."""
        queue = list(dict.fromkeys(names))
        for name in queue:
            queue += [
                child.text
                for child in self._find_children(self._elements[name], *VALUE_TAGS)
                if child.text not in queue
            ]
        return [name for name in queue if name in self._read_only]

    @staticmethod
    def _find_children(element, *tags):
        return [child for child in element if get_tag(child) in tags]

    def _find_read_only_registers(self, root):
        names = set()
        for parent in root.iter():
            for element in self._find_children(parent, *REGISTER_TAGS):
                modes = self._find_children(element, "AccessMode") or self._find_children(parent, "AccessMode")
                if not modes or modes[0].text == "RO" or LIMIT_REGISTER_NAME.search(element.get("Name")):
                    names.add(element.get("Name"))
        return names

    def _create_firmware_xml(self):
        """Return the XML with all conditions removed, caching disabled and every register writable."""
        root = ElementTree.fromstring(self.xml)
        namespace = root.tag.removesuffix("RegisterDescription")
        for element in list(root.iter()):
            for child in self._find_children(element, *CONDITIONS, "ImposedAccessMode", "AccessMode", "Cachable"):
                element.remove(child)
            for port in self._find_children(element, "pPort"):
                index = list(element).index(port)
                for offset, tag, text in [(1, "Cachable", "NoCache"), (0, "AccessMode", "RW")]:
                    element.insert(index + offset, ElementTree.Element(namespace + tag))
                    element[index + offset].text = text
        ElementTree.register_namespace("", namespace.strip("{}"))
        return ElementTree.tostring(root, "unicode")
