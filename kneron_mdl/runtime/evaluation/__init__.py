"""Scoring a compiled model on a data set."""

from kneron_mdl.runtime.evaluation.datasets import open_dataset
from kneron_mdl.runtime.evaluation.driver import evaluate
from kneron_mdl.runtime.evaluation.samples import Dataset, Sample

__all__ = ["Dataset", "Sample", "evaluate", "open_dataset"]
