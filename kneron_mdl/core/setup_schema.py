"""Slot tables of the FlatBuffers setup.bin (schema 1.2.35), in the notation of `flatbuffer`."""

from kneron_mdl.core.errors import FormatError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kneron_mdl.core.flatbuffer import Table

TABLES = (
    "INFContent magic:I=19840308 header:Header inputs:[Tensor outputs:[Tensor "
    "cpu_nodes:[Operator const_input:[Tensor",
    "Header platform:s target:i schema_version:SchemaVersion segment_info:[SegmentInfo "
    "encrypt_info:EncryptInfo addressing_mode:b file_schema_version:FileSchemaVersion run_val:I",
    "SchemaVersion major_num:I=1 minor_num:I=2 revision_num:I=31",
    "FileSchemaVersion major_num:I minor_num:I revision_num:I",
    "SegmentInfo segment:b start:I len:I",
    "EncryptInfo mode:b key:[B",
    "Tensor name:s format:I shape:[i raw_shape:[i quantization:QuantizationParameters "
    "buffer:Buffer const_data:[B shape_intrp_dim:[i inv_shape_intrp_dim:[i",
    "QuantizationParameters fxp_info:[FxpInfo",
    "FxpInfo scale:f radix:i",
    "Buffer entry:I=4294967295 len:i segment:b",
    "Operator name:s layer_index:I opcode_index:I builtin_options_type:B builtin_options:* "
    "inputs:[Tensor outputs:[Tensor direct_fp:? weights:[ConstData",
    "ConstData name:s shape:[i type:b values:[f",
)

MAGIC = 19840308
NO_ADDRESS = 0xFFFFFFFF
ABSOLUTE = 1
RELATIVE = 2
SEGMENTS = ("", "input", "output", "work", "commands", "weights", "setup")  # by number


def is_setup(root: "Table") -> bool:
    """Whether the fourth slot is a vector of tensors, where a NEF has a table."""
    if root.position("cpu_nodes") or root.position("const_input"):
        return True
    try:
        outputs = root.get("outputs")
        return bool(len(outputs) and outputs[0].position("shape") and outputs[0].get("shape"))
    except FormatError:
        return False
