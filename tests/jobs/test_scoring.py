import torch

from maskwork.datasets.sources.generated import generated_splits
from maskwork.jobs.inference import Outputs
from maskwork.jobs.scoring import score


def test_top5_counts_the_five_likeliest_classes_and_no_more():
    source = generated_splits(8, video=False).train
    logits = -torch.arange(8.0).expand(8, 8)  # so a sample of class n has its label in place n + 1
    result = score(Outputs(logits, torch.arange(8), torch.arange(8), []), source.classes, source)
    assert (result["top1"], result["top5"]) == (1 / 8, 5 / 8)
