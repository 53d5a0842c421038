"""The released name of `kneron_mdl.analysis.differences`."""

from kneron_mdl.analysis.differences import *
