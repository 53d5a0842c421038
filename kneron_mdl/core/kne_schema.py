"""Slot tables of a KNE (schema 3.0.17), in the notation of `flatbuffer`."""

TABLES = (
    "KNEContent magic:I header:KNEHeader models:[Model",
    "KNEHeader target:b compiler_version:s schema_version:SchemaVersion buffer_info:[BufferInfo",
    "SchemaVersion major_num:I minor_num:I revision_num:I",
    "BufferInfo buffer:b start_addr:Q len:Q",
    "Model header:ModelHeader cores:[Core const_input:[B",
    "ModelHeader id:i inputs:[Tensor outputs:[Tensor core_number:i npu_run_val:I "
    "dma_bank_info:[DmaBankInfo encrypt_info:EncryptInfo compiler_version:s "
    "schema_version:SchemaVersion buffer_info:[BufferInfo wt_ref_model_id:i=-1",
    "DmaBankInfo bank:b type:b association:b",
    "EncryptInfo mode:b key:[B",
    "Core header:CoreHeader exe_unit:[Core eu_params_type:B eu_params:*",
    "CoreHeader id:i dependency:[i inputs:[Tensor outputs:[Tensor parent:[i children:[i type:b",
    "NPUEUParams cmd:[B weight:[B",
    "CPUEUParams operators:[Operator",
    "LoopEUParams max_trip_count:I condition_var:Tensor npu_params:NPUEUParams",
    "Tensor name:s format:B ndim:B size:I size_aligned:I shape:[i stride_aligned:[I "
    "quantization:QuantizationParameters location:b start_addr:Q shape_intrp_dim:[b "
    "inv_shape_intrp_dim:[b ch_dim:B",
    "QuantizationParameters radix:[b scale:[B scale_count:I scale_type:b",
    "Operator name:s opcode_index:I builtin_options_type:B builtin_options:* inputs:[Tensor "
    "outputs:[Tensor weights:[ConstData input_order:[b",
    "ConstData name:s shape:[i type:b values:[B",
)

MAGIC = 19840308
OLDEST_VERSION = (3, 0, 4)  # earlier schemas number the slots of a tensor differently
EU_PARAMS = ("", "NPUEUParams", "CPUEUParams", "LoopEUParams")  # by union tag
LOCATIONS = ("", "input", "output", "work", "weights", "constants", "cpu")  # by number
DATA_TYPES = " bhiqBHIQf d"  # struct letter by number; bfloat16 (10) has none


def run_order(cores: "list[tuple[int, list[int]]]") -> "list[int] | None":
    """For each core's (id, ids that it waits for): their positions in the order that they run.

    That is the file's order, but for a core that stands before one it waits for. None if some can
    never start.
    """
    order: "list[int]" = []
    done = set()
    waiting: "dict[int, list[int]]" = {}  # by the id of a core that is not done
    for first in range(len(cores)):
        ready = [first]
        while ready:
            position = ready.pop(0)
            own, needs = cores[position]
            missing = [other for other in needs if other not in done]
            if missing:
                waiting.setdefault(missing[-1], []).append(position)
            else:
                order.append(position)
                done.add(own)
                ready += waiting.pop(own, ())
    return order if len(order) == len(cores) else None
