"""The head of `fit`, on features that a test has made up."""

from types import SimpleNamespace

import numpy as np

from maskwork.config.schema.tasks import FitSettings
from maskwork.datasets.sources.generated import class_names
from maskwork.datasets.targets.classes import Classes
from maskwork.jobs.fit.head import Head
from tests.tasks.scoring import ENCODER
from tests.tasks.test_few_samples import source_of


def head_on(values, labels):
    """For three classes. The first rows of the values are the training samples, which have those labels."""
    rows, train = {"train": np.arange(len(labels))}, source_of(Classes(class_names(3), labels))
    width = values.shape[1]
    features = SimpleNamespace(values=values.half(), width=width, sources={"train": train}, read=rows, rows=rows)
    spec = ENCODER.replace(encoder=ENCODER.encoder.replace(width=width, heads=2)).with_head(class_names(3), "mean")
    return Head(features, spec, FitSettings())
