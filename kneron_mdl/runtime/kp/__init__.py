"""The released name of `kneron_mdl.vendor_api.kp`."""

from kneron_mdl.vendor_api.kp import *
from kneron_mdl.vendor_api.kp import __all__ as __all__
