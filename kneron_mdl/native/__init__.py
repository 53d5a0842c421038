"""Our C kernels. They are optional: ask `available()` first."""

from kneron_mdl.native.library import available
from kneron_mdl.native.pictures import quantize, resize

__all__ = ["available", "quantize", "resize"]
