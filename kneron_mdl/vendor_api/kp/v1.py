"""`kp.v1`: where 2.x and 3.x keep the classes and calls of 1.x."""

# ruff: noqa: F401

from kneron_mdl.vendor_api.kp import inference
from kneron_mdl.vendor_api.kp.requests import (
    GenericRawBypassPreProcImageHeader,
    GenericRawImageHeader,
)
from kneron_mdl.vendor_api.kp.results import (
    GenericRawBypassPreProcResult,
    GenericRawBypassPreProcResultHeader,
    GenericRawResult,
    GenericRawResultHeader,
)

__all__ = ["inference"]
__all__ += [name for name in dir() if name[0].isupper()]  # every class above
