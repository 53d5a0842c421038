"""The vendor's model parser API under its C names, reading a model's description in place.

Out-parameters are return values. Nothing here raises for a bad handle, a bad index, a closed
session or a damaged file: a handle comes back as None, a status as -1, and a count, an address or
a length as 0.
"""

from kneron_mdl.core.chips import KL630
from kneron_mdl.core.describe import describe
from kneron_mdl.core.description import Description, StoredTensor
from kneron_mdl.core.errors import Error

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

DEFAULT_TGT = 0
KL520_TGT = 1
KL720_TGT = 2
KL530_TGT = 3
KL730_TGT = 4
KL630_TGT = 5
KL540_TGT = 6

MDL_IN_NODE = 0
MDL_OUT_NODE = 1
MDL_CPU_NODE = 2
MDL_CONST_NODE = 3
TOTAL_MDL_NODES = 4

MDL_SEQ_DEFAULT = 0
MDL_SEG_INPUT = 1
MDL_SEG_OUTPUT = 2
MDL_SEG_WORK = 3
MDL_SEG_CMD = 4
MDL_SEG_WT = 5
MDL_SEG_SETUP = 6
TOTAL_SEGS = 7

MDL_ENCY_NON = 0
MDL_ENCY_EFUSE = 1
MDL_ENCY_CUSTKEY = 2

DT_None = 0
DT_Int8 = 1
DT_Int16 = 2
DT_Int32 = 3
DT_Int64 = 4
DT_UInt8 = 5
DT_UInt16 = 6
DT_Uint32 = 7
DT_UInt64 = 8
DT_Float = 9
DT_Bfloat16 = 10
DT_Double = 11

ADDR_MODE_DEFAULT = 0
ADDR_MODE_ABS = 1
ADDR_MODE_REL = 2

DRAM_FMT_UNKNOWN = -1
DRAM_FMT_1W16C8B = 0
DRAM_FMT_1W16C8BHL = 1
DRAM_FMT_4W4C8B = 2
DRAM_FMT_4W4C8BHL = 3
DRAM_FMT_16W1C8B = 4
DRAM_FMT_16W1C8BHL = 5
DRAM_FMT_8W1C16B = 6
DRAM_FMT_PS_1W16C24B = 7
DRAM_FMT_RAW8B = 100
DRAM_FMT_RAW16B = 101
DRAM_FMT_RAW_FLOAT = 102

# Kinds of handle beyond the four of the nodes.
_TENSORS = 5
_PARAMETERS = 6


class Handle:
    """A node, a table of tensors, or a knot's options. It is void once its session is closed."""

    def __init__(self, session: Description, kind: int, items: "Any") -> None:
        self.session = session
        self.kind = kind
        self.items = items
        self.last: "tuple[int, StoredTensor | None]" = (-1, None)


def _guard(failure: "Any", function: "Callable[..., Any]", *arguments: "Any") -> "Any":
    try:
        return function(*arguments)
    except (Error, MemoryError):
        return failure


def _is_open(session: "Any") -> bool:
    return isinstance(session, Description) and not session.closed


def _items(hdl: "Any", *kinds: int) -> "Any":
    valid = isinstance(hdl, Handle) and hdl.kind in kinds and not hdl.session.closed
    return hdl.items if valid else ()


def _has(count: int, index: "Any") -> bool:
    return isinstance(index, int) and 0 <= index < count


def _tensors(hdl: "Any", items: "Any") -> "Handle | None":
    return Handle(hdl.session, _TENSORS, items) if items else None


def _of_knot(hdl: "Any", k_idx: int, failure: "Any", question: str, *arguments: int) -> "Any":
    knots = _items(hdl, MDL_CPU_NODE)
    if not _has(len(knots), k_idx):
        return failure
    return _guard(failure, lambda: getattr(hdl.session, question)(knots[k_idx], *arguments))


def mdl_parser_open(
    setup: "Any", record: "Any" = None, model: int = 0, target: int = DEFAULT_TGT
) -> "Description | None":
    """A session on a setup.bin and its fw_info.bin record, or on the model at a position of a KNE.

    `setup` may be bytes, a seekable file or a part of a `Container`. `target` is the container's
    chip, for a setup.bin that names none.
    """
    return _guard(None, describe, setup, record, model, target) if isinstance(model, int) else None


def mdl_parser_close(session: "Any") -> int:
    """End a session, which voids its handles. 0 on success."""
    if not _is_open(session):
        return -1
    session.closed = True
    return 0


def mdl_parse_get_target_id(session: "Any") -> int:
    """The model's chip, as a `_TGT` constant."""
    return session.target_id if _is_open(session) else DEFAULT_TGT


def mdl_parse_get_ency_mode(session: "Any") -> int:
    """-1 also for a model that is encrypted in a way that its description does not state."""
    return session.encryption if _is_open(session) else -1


def mdl_parse_get_ency_key(session: "Any") -> "bytes | int":
    """The key bytes that the description stores; -1 if it has none."""
    if not _is_open(session) or session.key is None:
        return -1
    return _guard(-1, lambda: bytes(session.key[:]))


def mdl_parse_get_addressing_mode(session: "Any") -> int:
    """An `ADDR_MODE_` constant."""
    return session.addressing if _is_open(session) else ADDR_MODE_DEFAULT


def _segment(session: "Any", seg: int) -> "tuple[int, int]":
    if not _is_open(session) or not _has(TOTAL_SEGS, seg):
        return 0, 0
    return _guard((0, 0), session.segment, seg)


def mdl_parse_get_seg_addr(session: "Any", seg: int) -> int:
    """The device address of a `MDL_SEG_` segment."""
    return _segment(session, seg)[0]


def mdl_parse_get_seg_len(session: "Any", seg: int) -> int:
    """Not in the C header."""
    return _segment(session, seg)[1]


def mdl_parse_get_node(session: "Any", node_type: int) -> "Handle | None":
    """None if the model has nothing of that kind."""
    if not _is_open(session) or not _has(TOTAL_MDL_NODES, node_type):
        return None
    items = _guard((), session.items, node_type)
    return Handle(session, node_type, items) if items else None


def mdl_parse_get_inputs_tensor_cnt(hdl: "Any") -> int:
    """The IN and OUT nodes answer for their inputs and for their outputs alike."""
    return len(_items(hdl, MDL_IN_NODE, MDL_OUT_NODE))


def mdl_parse_get_inputs_tensor_hdl(hdl: "Any") -> "Handle | None":
    """The tensors of the IN or the OUT node."""
    return _tensors(hdl, _items(hdl, MDL_IN_NODE, MDL_OUT_NODE))


mdl_parse_get_outputs_tensor_cnt = mdl_parse_get_inputs_tensor_cnt
mdl_parse_get_outputs_tensor_hdl = mdl_parse_get_inputs_tensor_hdl


def mdl_parse_get_consts_tensor_cnt(hdl: "Any") -> int:
    """The number of tensors of the CONST node."""
    return len(_items(hdl, MDL_CONST_NODE))


def mdl_parse_get_consts_tensor_hdl(hdl: "Any") -> "Handle | None":
    """The tensors of the CONST node."""
    return _tensors(hdl, _items(hdl, MDL_CONST_NODE))


def mdl_parse_get_tensor(hdl: "Any", idx: int) -> "StoredTensor | None":
    """All about a tensor at once, with its name, any rank and the chip's own format number.

    Not in the C header.
    """
    items = _items(hdl, _TENSORS)
    if not _has(len(items), idx):
        return None
    last = hdl.last
    if last[0] != idx:
        last = hdl.last = idx, _guard(None, lambda: hdl.session.tensor(items[idx]))
    return last[1]


def mdl_parse_get_fmt(hdl: "Any", idx: int) -> int:
    """A `DRAM_FMT_` constant, whichever number the chip itself uses."""
    tensor = mdl_parse_get_tensor(hdl, idx)
    number = KL630.format_number(tensor.layout) if tensor else None  # the header's numbering
    return DRAM_FMT_UNKNOWN if number is None else number


def mdl_parse_get_shape(hdl: "Any", idx: int) -> "tuple[int, ...] | int":
    """(batch, ch, h, w). A lower rank is filled up with ones, and a higher one fails."""
    tensor = mdl_parse_get_tensor(hdl, idx)
    if tensor is None or len(tensor.shape) > 4:
        return -1
    return (tensor.shape + (1, 1, 1, 1))[:4]


def mdl_parse_get_out_addr(session: "Any", hdl: "Any", idx: int) -> int:
    """The device address of a tensor's buffer."""
    tensor = mdl_parse_get_tensor(hdl, idx)
    return tensor.address if tensor and hdl.session is session else 0


def mdl_parse_get_out_len(hdl: "Any", idx: int) -> int:
    """The bytes of a tensor's buffer, padding included."""
    tensor = mdl_parse_get_tensor(hdl, idx)
    return _guard(0, tensor.size_bytes) if tensor else 0


def mdl_parse_get_const_data_addr(hdl: "Any", idx: int) -> int:
    """Where a constant's bytes are stored."""
    tensor = mdl_parse_get_tensor(hdl, idx)
    return tensor.data_address if tensor else 0


def mdl_parse_get_const_data_len(hdl: "Any", idx: int) -> int:
    """The number of bytes stored for a constant."""
    tensor = mdl_parse_get_tensor(hdl, idx)
    return len(tensor.data) if tensor else 0


def mdl_parse_get_quant_vector_len(hdl: "Any", idx: int) -> int:
    """The number of (scale, radix) cells: one, or one for each channel."""
    tensor = mdl_parse_get_tensor(hdl, idx)
    return tensor.cell_count if tensor else 0


def mdl_parse_get_quant_vector_cell(
    hdl: "Any", t_idx: int, q_idx: int
) -> "tuple[int, float, int] | int":
    """(ch, scale, radix)."""
    tensor = mdl_parse_get_tensor(hdl, t_idx)
    if tensor is None or not _has(tensor.cell_count, q_idx):
        return -1
    cell = _guard(None, tensor.cell, q_idx)
    return (q_idx, cell[0], cell[1]) if cell else -1


def mdl_parse_get_cpu_knot_count(hdl: "Any") -> int:
    """The number of knots of the CPU node."""
    return len(_items(hdl, MDL_CPU_NODE))


def mdl_parse_get_cpu_operator_info(
    hdl: "Any", k_idx: int
) -> "tuple[Handle, int, str, int, str] | None":
    """(handle of the parameters, opcode, oper_name, union_type_id, union_type_name)."""
    info = _of_knot(hdl, k_idx, None, "operator")
    if info is None:
        return None
    return (Handle(hdl.session, _PARAMETERS, (hdl, k_idx, info[0])),) + info


def mdl_parse_get_cpu_params(hdl: "Any", opcode: int) -> "dict[str, Any] | int":
    """The options by name, or -1 if there are none. A legacy knot gives its sizes and `op_type`."""
    knot = _items(hdl, _PARAMETERS)
    if not knot or knot[2] != opcode:
        return -1
    return _of_knot(knot[0], knot[1], None, "options") or -1


def mdl_parse_get_cpu_weights(hdl: "Any", k_idx: int) -> "list[Any] | int":
    """(name, shape, `DT_` constant, bytes) of each constant operand. Not in the C header."""
    return _of_knot(hdl, k_idx, -1, "weights")


def mdl_parse_get_cpu_inputs_tensor_len(hdl: "Any", k_idx: int) -> int:
    """The number of a knot's inputs."""
    return len(_of_knot(hdl, k_idx, (), "operands", MDL_IN_NODE))


def mdl_parse_get_cpu_outputs_tensor_len(hdl: "Any", k_idx: int) -> int:
    """The number of a knot's outputs."""
    return len(_of_knot(hdl, k_idx, (), "operands", MDL_OUT_NODE))


def mdl_parse_get_cpu_inputs_tensor_hdl(hdl: "Any", k_idx: int) -> "Handle | None":
    """The tensors that a knot reads."""
    return _tensors(hdl, _of_knot(hdl, k_idx, (), "operands", MDL_IN_NODE))


def mdl_parse_get_cpu_outputs_tensor_hdl(hdl: "Any", k_idx: int) -> "Handle | None":
    """The tensors that a knot writes."""
    return _tensors(hdl, _of_knot(hdl, k_idx, (), "operands", MDL_OUT_NODE))
