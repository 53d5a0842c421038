"""The released name of `kneron_mdl.engines`."""

from kneron_mdl.engines import *
from kneron_mdl.engines import __all__ as __all__
