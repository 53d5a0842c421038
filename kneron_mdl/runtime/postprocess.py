"""The released name of `kneron_mdl.postprocess`."""

from kneron_mdl.postprocess import *
from kneron_mdl.postprocess import __all__ as __all__
