"""The released name of `kneron_mdl.compiler.targets.kl520`."""

from kneron_mdl.compiler.targets.kl520 import *
from kneron_mdl.compiler.targets.kl520 import __all__ as __all__
