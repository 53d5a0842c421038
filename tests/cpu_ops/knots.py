import numpy as np

from kneron_mdl.core.operator_codes import operator_code
from kneron_mdl.parser import Constant, Knot, Tensor


def tensor(shape, layout="16W1C8B", radix=(4,), scale=(1.25,), **more):
    return Tensor("t", tuple(shape), layout, radix, scale, **more)


def constant(values):
    array = np.array(values, np.float32)
    return Constant("w", array.shape, "float32", memoryview(array.tobytes()))


def knot(operator, inputs, outputs, options=None, weights=(), **more):
    code = operator_code(operator) or 12345
    constants = tuple(map(constant, weights))
    return Knot(
        "k", operator, code, tuple(inputs), tuple(outputs), options or {}, constants, **more
    )


def kl520_knot(op_type, before, after, operator="Upsample", **more):
    return knot(operator, [tensor((1, *before))], [tensor((1, *after))], op_type=op_type, **more)
