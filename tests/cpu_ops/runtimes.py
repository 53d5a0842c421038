import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from kneron_mdl import cpu_ops
from kneron_mdl.graph import Operator


def operand_names(operands):
    return tuple("" if x is None else f"in{k}" for k, x in enumerate(operands))


def ours(op_type, operands, attributes, opset=13, count=1):
    outputs = tuple(f"out{k}" for k in range(count))
    operator = Operator("node", operand_names(operands), outputs, op_type, attributes, "", opset)
    return cpu_ops.run_operator(operator, operands)


def onnx_runtime(op_type, operands, attributes, opset=13, count=1):
    names, outputs = operand_names(operands), [f"out{k}" for k in range(count)]
    node = helper.make_node(op_type, names, outputs, **attributes)
    given = zip(operands, names, strict=True)
    stored = [numpy_helper.from_array(np.asarray(x), name) for x, name in given if name]
    results = [helper.make_tensor_value_info(x, TensorProto.UNDEFINED, None) for x in outputs]
    for result in results:
        result.ClearField("type")
    graph = helper.make_graph([node], "one node", [], results, stored)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {})
