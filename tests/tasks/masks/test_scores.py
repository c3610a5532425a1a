"""The metrics and the loss, against plain references."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics

from maskwork.core.methods.segmenter import mask_loss
from maskwork.core.models.positions import resize_maps
from maskwork.jobs.models import open_model
from maskwork.tasks.mask_scores import MaskScores
from tests import runs
from tests.tasks.masks.shapes import read


@pytest.mark.parametrize("seed", range(3))
def test_the_metrics_are_scikit_learns_at_the_masks_own_size(seed):
    generator = np.random.default_rng(seed)
    masks = [generator.choice(np.uint8([0, 1, 2, 5, 255]), generator.integers(9, 60, 2)) for _ in range(7)]
    source = read([(np.zeros((*mask.shape, 3), np.uint8), mask) for mask in masks], ignore_value=255)
    spec = open_model(runs.TEACHER).spec.with_head(source.targets.names, "levels", "mask")
    logits = torch.from_numpy(generator.normal(size=(7, 4, *spec.encoder.input_size))).float()
    scorer = MaskScores(source, spec)
    scorer.add(np.arange(7), logits)
    result = scorer.result()

    truth = np.concatenate([mask.ravel() for mask in masks])
    resized = [F.interpolate(own[None], mask.shape, mode="bilinear")[0] for own, mask in zip(logits, masks)]
    predicted = np.array([0, 1, 2, 5])[torch.cat([own.argmax(0).flatten() for own in resized])]
    pair = truth[truth != 255], predicted[truth != 255]
    assert result["mean_iou"] == pytest.approx(metrics.jaccard_score(*pair, average="macro"))
    assert result["mean_dice"] == pytest.approx(metrics.f1_score(*pair, average="macro"))
    assert result["pixel_accuracy"] == pytest.approx(metrics.accuracy_score(*pair))
    per_class = result["per_class"].values()
    assert [own["iou"] for own in per_class] == pytest.approx(metrics.jaccard_score(*pair, average=None))
    assert [own["dice"] for own in per_class] == pytest.approx(metrics.f1_score(*pair, average=None))
    assert all(own["iou_interval"][0] < own["iou"] < own["iou_interval"][1] for own in per_class)


def test_the_loss_is_the_plain_one_for_each_sample_and_adds_up_over_micro_batches():
    torch.manual_seed(0)
    logits, label = torch.randn(4, 3, 6, 7), torch.randint(0, 3, (4, 6, 7), dtype=torch.uint8)
    label[0, :2], label[1][label[1] == 2], label[3] = 255, 0, 255

    def plain(own, truth):
        if (truth == 255).all():
            return torch.tensor(0.0)
        odds, known = own.softmax(0)[:, truth != 255], truth[truth != 255]
        dice = [2 * odds[c][known == c].sum() / (odds[c].sum() + (known == c).sum()) for c in known.unique().tolist()]
        return F.cross_entropy(own[None], truth[None].long(), ignore_index=255) + 1 - sum(dice) / len(dice)

    torch.testing.assert_close(mask_loss(logits, label), sum(map(plain, logits, label)) / 4)
    torch.testing.assert_close(mask_loss(logits, label), sum(map(mask_loss, logits.split(2), label.split(2))) / 2)


def test_enlarging_by_products_is_bilinear():
    maps = torch.randn(2, 3, 4, 5, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(resize_maps(maps, 28, 17, "linear"), F.interpolate(maps, (28, 17), mode="bilinear"))
