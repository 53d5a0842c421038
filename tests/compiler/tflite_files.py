"""Writes TFLite files of one operation, through the functions generated from the schema."""

import flatbuffers
import numpy as np
import tflite


def _table(builder, kind, **fields):
    getattr(tflite, f"{kind}Start")(builder)
    for name, value in fields.items():
        getattr(tflite, f"{kind}Add{name}")(builder, value)
    return getattr(tflite, f"{kind}End")(builder)


def _tables(builder, *offsets):
    builder.StartVector(4, len(offsets), 4)
    for offset in reversed(offsets):
        builder.PrependUOffsetTRelative(offset)
    return builder.EndVector()


def one_operation(kind, shape, signature=None, **options):
    """A float model from `x` to `y`. `options` are the fields of the operation's own table."""
    b = flatbuffers.Builder()

    def numbers(*values):
        return b.CreateNumpyVector(np.array(values, np.int32))

    sizes = {"Shape": numbers(*shape), "ShapeSignature": numbers(*signature or shape)}
    tensors = [_table(b, "Tensor", Name=b.CreateString(name), **sizes) for name in "xy"]
    edges = {"Inputs": numbers(0), "Outputs": numbers(1)}
    own = {}
    if options:
        name = f"{kind.title()}Options"
        own["BuiltinOptions"] = _table(b, name, **options)
        own["BuiltinOptionsType"] = getattr(tflite.BuiltinOptions, name)
    operators = _tables(b, _table(b, "Operator", **edges, **own))
    graph = _table(b, "SubGraph", Tensors=_tables(b, *tensors), Operators=operators, **edges)
    number = getattr(tflite.BuiltinOperator, kind)
    code = _table(b, "OperatorCode", BuiltinCode=number, DeprecatedBuiltinCode=min(number, 127))
    parts = {"OperatorCodes": _tables(b, code), "Subgraphs": _tables(b, graph)}
    b.Finish(_table(b, "Model", Version=3, **parts), b"TFL3")
    return bytes(b.Output())
