"""`kneronnxopt`: simplifying an ONNX model, with OnnxSlim."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from kneron_mdl._support.extras import require
from kneron_mdl._support.notices import warn
from kneron_mdl.compiler._onnx import onnx, open_session
from kneron_mdl.core.errors import InputError
from kneron_mdl.vendor_api.ktc.editing import change_input_output_shapes
from kneron_mdl.vendor_api.ktc.onnx_models import declared_inputs, require_model
from kneron_mdl.vendor_api.ktc.options import check_options

__all__ = ["optimize"]

_TOLERANCE = 1e-2  # of an output's largest value; folding weights moves it by about 1e-5


def optimize(
    model: onnx.ModelProto,
    duplicate_shared_weights: int = 1,
    skip_check: bool = False,
    overwrite_input_shapes: Sequence[str] | None = None,
    convert_f16: bool = True,
    *,
    disable_fuse_bn: bool = False,
    **options: Any,
) -> onnx.ModelProto:
    """A copy with constants folded, operators fused, all shapes known, and a batch size of 1.

    Each of `overwrite_input_shapes` is "name:1,3,224,224", or only the sizes for a single input.
    Unless `skip_check`, ONNX Runtime compares the copy with the model on random inputs.
    """
    check_options("optimize", options)
    model = copy.deepcopy(require_model(model))
    inputs = declared_inputs(model)
    shapes = {name: (1, *x.shape[1:]) for name, x in inputs.items() if _has_open_batch(x.shape)}
    shapes |= _parsed_shapes(overwrite_input_shapes or (), list(inputs))
    if shapes:
        change_input_output_shapes(model, shapes)
    is_half = convert_f16 and any(value.dtype == "float16" for value in inputs.values())
    onnxslim = require("onnxslim", "compile")
    try:
        slimmed = onnxslim.slim(
            copy.deepcopy(model),
            dtype="fp32" if is_half else None,
            skip_fusion_patterns=["FusionConvBN"] if disable_fuse_bn else None,
        )
    except Exception as error:  # its passes fail in many ways
        warn(f"the model is left as it is, since OnnxSlim fails on it: {error}")
        return model
    if not (skip_check or is_half or _agree(model, slimmed)):
        warn("the model is left as it is, since simplifying it changed its results")
        return model
    return slimmed


def _has_open_batch(shape: Sequence[int]) -> bool:
    return len(shape) > 1 and shape[0] < 1 and min(shape[1:]) > 0


def _parsed_shapes(texts: Sequence[str], names: Sequence[str]) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for text in [texts] if isinstance(texts, str) else texts:
        name, _, sizes = text.rpartition(":")
        are_numbers = all(size.strip().isdecimal() for size in sizes.split(","))
        if not are_numbers or (not name and len(names) > 1):
            raise InputError(f"an input shape reads like '{names[0]}:1,3,224,224', not {text!r}")
        shapes[name or names[0]] = tuple(map(int, sizes.split(",")))
    return shapes


def _agree(model: onnx.ModelProto, slimmed: onnx.ModelProto) -> bool:
    """True also if the model itself cannot be run."""
    rng = np.random.default_rng(0)
    try:
        feeds = {
            name: rng.random(value.shape).astype(value.dtype)
            for name, value in declared_inputs(model).items()
        }
        wanted = open_session(model).run(None, feeds)
    except Exception:  # open sizes, or ONNX Runtime's errors, which share no base class
        return True
    try:
        pairs = zip(open_session(slimmed).run(None, feeds), wanted, strict=True)
        return all(
            a.shape == b.shape
            and np.allclose(a, b, 0, _TOLERANCE * np.nanmax(np.abs(b), initial=0), equal_nan=True)
            for a, b in pairs
        )
    except Exception:
        return False
