"""The released name of `kneron_mdl.analysis.inspection`."""

from kneron_mdl.analysis.inspection import *
