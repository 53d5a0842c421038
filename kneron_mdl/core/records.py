"""Field tables of fw_info.bin and the legacy setup.bin.

A table names its fields in order. Each is a little-endian 32-bit word: see `word_type`.
"""

import struct

from kneron_mdl.core.errors import FormatError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# fw_info.bin: a count, that many records, the end address, size and CRC of all_models.bin, a CRC
# for each model, and a CRC of all that. The oldest files end before the CRCs.
FW_RECORD = (
    "model_id version input_addr input_len output_addr output_len work_addr work_len "
    "cmd_addr cmd_len weight_addr weight_len setup_addr setup_len"
)

LEGACY_MAGIC = 0x8EB5A462
BOUND_TO_DEVICE = 0xFFFF0000  # the `key_offset` of a model that only one device can decrypt
KL520_HEADER = (
    "magic version key_offset model_type app_type dram_start dram_size input_row input_col "
    "input_channel cmd_start cmd_size weight_start weight_size input_start input_size "
    "input_radix output_num"
)
KL720_HEADER = (
    "magic version key_offset model_type app_type dram_start dram_size cmd_start cmd_size "
    "weight_start weight_size input_start input_size input_num output_num"
)

# The nodes that follow the header, by their first word. A CPU node is followed by its output's
# data node and then its inputs'; an output or data node by `supernum` super nodes.
START, CPU, OUTPUT, DATA, SUPER, INPUT = range(6)
NODES = (
    "kind next_npu",
    "kind input_datanode_num op_type in_row in_col in_ch out_row out_col out_ch "
    "h_pad w_pad kernel_h kernel_w stride_h stride_w",
    "kind supernum format row_start col_start ch_start row_length col_length ch_length "
    "index radix scale",
    "kind supernum format radix scale row_start col_start ch_start row_length col_length ch_length",
    "kind addr row_start col_start ch_start row_length col_length ch_length",
    "kind index format row col channel start size radix",
)

# The `op_type` of a KL520 CPU node, and the operator of the newer files that stands for it.
KL520_OPERATORS = (
    (0, "Softmax"),
    (1, "Flatten"),
    (2, "Dropout"),
    (3, "Reshape"),
    (100, "Upsample"),  # nearest
    (101, "Upsample"),  # bilinear
    (102, "KneronUpsampleZeroFill"),
    (1000, "Mystery"),
)


def word_type(name: str) -> str:
    """The `struct` letter of a field."""
    if name == "scale":
        return "f"
    return "i" if name.endswith("radix") else "I"


def record_size(table: str) -> int:
    """The bytes of a record with these fields."""
    return 4 * (table.count(" ") + 1)


def read_number(data: "Any", offset: int, letter: str = "I") -> "Any":
    """The little-endian number at `offset` of anything that has a length and can be sliced."""
    end = offset + struct.calcsize("<" + letter)
    if offset < 0 or end > len(data):
        raise FormatError("offset %d lies outside the %d bytes of data" % (offset, len(data)))
    return struct.unpack("<" + letter, data[offset:end])[0]


def read_field(data: "Any", offset: int, table: str, name: str) -> "Any":
    """One field of the record that starts at `offset`."""
    word = table.count(" ", 0, (" " + table + " ").index(" " + name + " "))
    return read_number(data, offset + 4 * word, word_type(name))
