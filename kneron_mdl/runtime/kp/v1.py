"""The released name of `kneron_mdl.vendor_api.kp.v1`."""

from kneron_mdl.vendor_api.kp.v1 import *
from kneron_mdl.vendor_api.kp.v1 import __all__ as __all__
