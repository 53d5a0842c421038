"""Scoring a compiled model on a data set."""

from kneron_mdl.data.datasets import open_dataset
from kneron_mdl.data.samples import Dataset, Sample
from kneron_mdl.evaluation.driver import evaluate

__all__ = ["Dataset", "Sample", "evaluate", "open_dataset"]
