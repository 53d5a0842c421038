"""What the FlatBuffers setup.bin and the KNE have in common: operators and their options."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from kneron_mdl.core import operator_options
from kneron_mdl.core.flatbuffer import find_table
from kneron_mdl.core.operator_codes import operator_name
from kneron_mdl.parser.fields import UNKNOWN, Fields, with_defaults
from kneron_mdl.parser.model import Constant, Knot, Tensor

DATA_TYPES = (
    "", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float32", "bfloat16", "float64",
)  # fmt: skip
_ENCRYPTION = ("none", "none", "efuse", "customer key")
_OPERAND_KINDS = ("input", "weight")


def enum_name(names: tuple[str, ...], number: int) -> str:
    """The name of an enum's value, or "unknown(number)"."""
    return (names[number] if 0 <= number < len(names) else "") or f"unknown({number})"


def encryption_name(header: Fields) -> str:
    """`Model.encryption`, from the header of a setup.bin or of a KNE's model."""
    return enum_name(_ENCRYPTION, header.get("encrypt_info", {}).get("mode", 0))


@lru_cache(maxsize=8)
def option_tables(kne_version: tuple[int, ...] | None) -> dict[str, str]:
    """The slot tables of the options by name, for a KNE of this version or for a setup.bin."""
    tables = (operator_options.options_table(tag, kne_version) for tag in range(1, 256))
    return {table.split()[0]: table for table in tables if table}


class KnotReader:
    """Makes a `Knot` of an operator's stored fields. `kne_version` is None for a setup.bin."""

    def __init__(
        self,
        tensors: Callable[[list[Fields]], tuple[Tensor, ...]],
        kne_version: tuple[int, ...] | None = None,
    ) -> None:
        self.tensors = tensors
        self.kne_version = kne_version
        self.option_tables = option_tables(kne_version)

    def knot(self, fields: Fields) -> Knot:
        opcode = fields.get("opcode_index", 0)
        options_type, options = next(iter(fields.get("builtin_options", {"": {}}).items()))
        return Knot(
            name=fields.get("name", ""),
            operator=operator_name(opcode) or f"unknown({opcode})",
            opcode=opcode,
            inputs=self.tensors(fields.get("inputs", [])),
            outputs=self.tensors(fields.get("outputs", [])),
            options=self.options(options, self.option_tables.get(options_type, "")),
            weights=tuple(map(self.constant, fields.get("weights", []))),
            options_type=options_type,
            operand_order=tuple(
                enum_name(_OPERAND_KINDS, kind) for kind in fields.get("input_order", ())
            ),
            direct_fp=fields.get("direct_fp", False),
        )

    def options(self, fields: Fields, slots: str) -> dict[str, Any]:
        """The options under their ONNX names: those of a pooling `base` table are merged in."""
        options = with_defaults(fields, slots)
        if "base" in options:
            base_slots = find_table(operator_options.KNE, "PoolBaseOptions")
            options |= with_defaults(options.pop("base"), base_slots)
        options.pop(UNKNOWN, None)
        for name, value in options.items():
            if name in ("node_list", "group_nodes"):
                options[name] = tuple(map(self.knot, value))
            elif name == "attributes":
                options[name] = tuple(map(self.constant, value))
            elif isinstance(value, list):
                options[name] = tuple(value)
        return options

    def constant(self, fields: Fields) -> Constant:
        # A setup.bin stores floats whatever the type in the source network was.
        typed = self.kne_version is not None
        dtype = enum_name(DATA_TYPES, fields.get("type", 0)) if typed else "float32"
        values = fields.get("values", memoryview(b""))
        return Constant(fields.get("name", ""), fields.get("shape", ()), dtype, values)
