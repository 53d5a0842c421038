"""The released name of `kneron_mdl.evaluation`."""

from kneron_mdl.evaluation import *
from kneron_mdl.evaluation import __all__ as __all__
