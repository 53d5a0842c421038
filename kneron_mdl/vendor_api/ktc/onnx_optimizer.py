"""`ktc.onnx_optimizer`: the flows that bring a model to ONNX and simplify it, and the editor."""

import copy
from collections.abc import Sequence
from typing import Any, NoReturn

from kneron_mdl._support.files import PathLike
from kneron_mdl.compiler._onnx import onnx
from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.vendor_api.ktc.cutting import (
    cut_graph_from_nodes,
    delete_inputs,
    delete_nodes,
    delete_outputs,
    remove_nodes_with_types,
    remove_tail,
)
from kneron_mdl.vendor_api.ktc.editing import (
    add_bn_after,
    add_conv_after,
    change_input_output_shapes,
    pixel_modify,
    rename_output,
    swap_colours,
)
from kneron_mdl.vendor_api.ktc.kneronnxopt import optimize
from kneron_mdl.vendor_api.ktc.onnx_models import require_model
from kneron_mdl.vendor_api.ktc.paths import input_path
from kneron_mdl.vendor_api.ktc.tflite import tflite_to_onnx

__all__ = [
    "add_bn_after",
    "add_conv_after",
    "caffe2onnx_flow",
    "change_input_output_shapes",
    "convert_opset_8_to_9",
    "convert_opset_9_to_11",
    "convert_opset_10_to_11",
    "cut_graph_from_nodes",
    "delete_inputs",
    "delete_nodes",
    "delete_outputs",
    "keras2onnx_flow",
    "onnx1_4to1_6",
    "onnx2onnx_flow",
    "pixel_modify",
    "remove_nodes_with_types",
    "rename_output",
    "tflite2onnx_flow",
    "torch_exported_onnx_flow",
]


def onnx2onnx_flow(
    m: onnx.ModelProto,
    disable_fuse_bn: bool = False,
    *,
    bgr: bool = False,
    norm: bool = False,
    rgba2yynn: bool = False,
    eliminate_tail: bool = False,
    **options: Any,
) -> onnx.ModelProto:
    """A simplified copy.

    With `bgr` it takes RGB in place of BGR, and with `norm` it first adds 0.5 to its input.
    `eliminate_tail` removes the softmaxes and changes of shape at its end.
    """
    if rgba2yynn:
        raise UnsupportedError(
            "rgba2yynn is not offered; give the model a grey input, and send it RAW8 pictures"
        )
    model = optimize(m, disable_fuse_bn=disable_fuse_bn, **options)
    if bgr:
        swap_colours(model)
    if norm:
        pixel_modify(model, [1.0], [0.5])
    return remove_tail(model) if eliminate_tail else model


def torch_exported_onnx_flow(m: onnx.ModelProto, disable_fuse_bn: bool = False) -> onnx.ModelProto:
    """A simplified copy."""
    return optimize(m, disable_fuse_bn=disable_fuse_bn)


def tflite2onnx_flow(
    tflite_path: PathLike, release_mode: bool = True, bottom_nodes: Sequence[str] = ()
) -> onnx.ModelProto:
    """A TFLite file as float ONNX, up to the tensors `bottom_nodes` if any are named.

    In `release_mode` its pictures are NCHW; otherwise they stay NHWC.
    """
    return optimize(tflite_to_onnx(input_path(tflite_path), bottom_nodes or (), release_mode))


def keras2onnx_flow(*arguments: Any, **options: Any) -> NoReturn:
    """Refused, with advice."""
    raise UnsupportedError(
        "Keras models are not converted here. Save the model with tf.lite.TFLiteConverter and "
        "call tflite2onnx_flow, or export it with tf2onnx and call onnx2onnx_flow"
    )


def caffe2onnx_flow(*arguments: Any, **options: Any) -> NoReturn:
    """Refused, with advice."""
    raise UnsupportedError(
        "Caffe models are not converted here. Convert the model with a tool such as caffe2onnx, "
        "then call onnx.load and onnx2onnx_flow"
    )


def convert_opset_8_to_9(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy with at least opset 9."""
    return _upgraded(model, 9)


def convert_opset_9_to_11(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy with at least opset 11."""
    return _upgraded(model, 11)


convert_opset_10_to_11 = onnx1_4to1_6 = convert_opset_9_to_11


def _upgraded(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    imports = require_model(model).opset_import
    if any(each.domain in ("", "ai.onnx") and each.version >= opset for each in imports):
        return copy.deepcopy(model)
    try:
        upgraded = onnx.version_converter.convert_version(model, opset)
    except Exception as error:  # the converter's errors share no base class
        raise UnsupportedError(
            f"ONNX cannot bring this model to opset {opset} ({error}); leave the step out, as our "
            "compiler reads older opsets too"
        ) from error
    upgraded.ir_version = max(upgraded.ir_version, 6)
    return upgraded
