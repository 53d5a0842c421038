"""The Python interface of Kneron's toolchain, served by our compiler.

`kneron-mdl toolchain` gives this package to a script under the name `ktc`.
"""

from kneron_mdl.vendor_api.ktc import onnx_optimizer
from kneron_mdl.vendor_api.ktc.arrays import convert_channel_last_to_first, get_radix
from kneron_mdl.vendor_api.ktc.inference import kneron_inference
from kneron_mdl.vendor_api.ktc.models import ModelConfig, combine_nef, compile, encrypt_compile

__all__ = [
    "ModelConfig",
    "combine_nef",
    "compile",
    "convert_channel_last_to_first",
    "encrypt_compile",
    "get_radix",
    "kneron_inference",
    "onnx_optimizer",
]
