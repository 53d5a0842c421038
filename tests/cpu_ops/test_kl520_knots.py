import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kneron_mdl as km
from kneron_mdl import cpu_ops, dram_formats
from kneron_mdl.core import kl520_knots
from kneron_mdl.core.program import Memory
from tests.cpu_ops.knots import kl520_knot
from tests.cpu_ops.runtimes import onnx_runtime, ours


def padded(columns):
    return -(-columns // 16) * 16


def firmware(op_type, source, before, after):
    """The firmware's formulas, one (row, column) at a time."""
    (_, rows, columns), (channels, new_rows, new_columns) = before, after
    result = np.zeros((new_rows, channels, padded(new_columns)), np.uint8)
    f = np.float32
    for h in range(new_rows):
        for w in range(result.shape[2]):
            if op_type == 100 and new_columns == 2 * columns:
                result[h, :, w] = source[h // 2, :, w // 2]
            elif op_type == 100 and w < new_columns:
                y, x = f(h) / (f(new_rows) / f(rows)), f(w) / (f(new_columns) / f(columns))
                result[h, :, w] = source[int(y), :, int(x)]
            elif w < new_columns and h % 2 == w % 2 == 0:
                result[h, :, w] = source[h // 2, :, w // 2]
    return result


@st.composite
def cases(draw):
    channels, rows, columns = (draw(st.integers(3, high)) for high in (4, 15, 40))
    kind = draw(st.sampled_from(["double", "general", "zero-fill"]))
    if kind == "general":
        after = draw(st.integers(1, 45)), draw(st.integers(columns, 90))
    elif kind == "zero-fill":
        after = 2 * rows - draw(st.integers(0, 1)), 2 * columns - draw(st.integers(0, 1))
    if kind == "double" or (kind == "general" and after[1] == 2 * columns):
        after = 2 * rows, 2 * columns
    return 102 if kind == "zero-fill" else 100, (channels, rows, columns), (channels, *after)


def check(op_type, before, after):
    shape = (before[1], before[0], padded(before[2]))
    source = np.random.default_rng(0).integers(1, 256, shape, np.uint8)
    expected = firmware(op_type, source, before, after).tobytes()
    knot = kl520_knot(op_type, before, after)
    assert cpu_ops.firmware_supports("KL520", knot)
    assert cpu_ops.run_knot(knot, "KL520", [source.tobytes()]) == [expected]

    memory = Memory(bytearray(source.tobytes() + b"\xee" * len(expected)), 0)
    kl520_knots.run(op_type, memory, 0, before, source.size, after)
    assert memory.read(source.size, len(expected)) == expected

    stored = dram_formats.unpack(source.tobytes(), knot.inputs[0], "KL520")
    visible = dram_formats.unpack(expected, knot.outputs[0], "KL520")
    np.testing.assert_array_equal(cpu_ops.run_knot_arrays(knot, "KL520", [stored])[0], visible)

    form = cpu_ops.knot_operator(knot, "KL520")
    assert form.moves_bytes
    for run, x in ((ours, stored), (onnx_runtime, stored.astype(np.float32))):
        operands = [x if isinstance(operand, int) else operand for operand in form.operands]
        result = run(form.op_type, operands, form.attributes, form.opset)[0]
        np.testing.assert_array_equal(result, visible)


@given(cases())
def test_every_form_moves_the_firmwares_bytes(case):
    check(*case)


def test_float32_rounding_decides_the_source_as_on_the_chip():
    rows, _ = kl520_knots.sources(100, (1, 14, 3), (1, 16, 5))
    assert rows != [h * 14 // 16 for h in range(16)]
    check(100, (1, 14, 3), (1, 16, 5))


def test_only_doubling_works_beyond_256_columns():
    check(100, (1, 1, 300), (1, 2, 600))


@pytest.mark.parametrize(
    ("op_type", "before", "after", "reason"),
    [
        (101, (1, 2, 2), (1, 4, 4), "no routine for operation 101"),
        (0, (1, 2, 2), (1, 2, 2), "no routine for operation 0"),
        (100, (1, 2, 257), (1, 6, 771), "wider than 256"),
        (102, (1, 2, 257), (1, 3, 513), "wider than 256"),
        (100, (1, 2, 8), (1, 2, 7), "shrink"),
        (100, (1, 4, 4), (1, 6, 8), "doubles the rows"),
        (102, (1, 3, 3), (1, 7, 7), "ratio of 2"),
        (102, (1, 1, 3), (1, 1, 5), "ratio of 2"),
        (102, (1, 9, 3), (1, 20, 5), "ratio of 2"),
        (100, (2, 2, 2), (3, 4, 4), "cannot turn"),
    ],
)
def test_what_goes_wrong_on_the_chip_is_refused(op_type, before, after, reason):
    knot = kl520_knot(op_type, before, after)
    assert cpu_ops.firmware_supports("KL520", knot) is False
    with pytest.raises(km.UnsupportedError, match=reason):
        cpu_ops.run_knot(knot, "KL520", [bytes(4096)])


def test_a_node_that_contradicts_its_tensors_or_a_short_buffer_is_refused():
    knot = kl520_knot(100, (1, 2, 2), (1, 4, 4), options={"in_row": 3})
    assert "in_row as 3" in cpu_ops.firmware_refusal("KL520", knot)
    knot = kl520_knot(100, (1, 2, 2), (1, 4, 4))
    with pytest.raises(km.InputError, match="reads 32 bytes, not 31"):
        cpu_ops.run_knot(knot, "KL520", [bytes(31)])
    with pytest.raises(km.UnsupportedError, match="legacy"):
        cpu_ops.run_knot(knot, "KL720", [bytes(32)])
