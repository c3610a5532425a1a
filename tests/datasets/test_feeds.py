"""The trainer's plan, and the batches that are made from it."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms

from maskwork.config.schema.tasks import AugmentSettings
from maskwork.datasets.decode.arrays import ArrayPicture
from maskwork.datasets.decode.base import Box
from maskwork.datasets.draws import Draws
from maskwork.datasets.sources.generated import generated_splits
from maskwork.datasets.transforms.augment import Augment
from maskwork.datasets.transforms.regularise import drop_path_field
from maskwork.datasets.transforms.views import CROP_DRAWS, EvaluationViews, TrainingViews, random_box
from maskwork.geometry import IMAGENET_MEAN, IMAGENET_STD, Shape
from tests import runs

quick = settings(max_examples=25, derandomize=True, deadline=None, database=None)
NOISE = np.random.default_rng(0).integers(0, 256, (90, 70, 3), np.uint8)


@quick
@given(
    st.sampled_from(["mae", "multiscale", "views", "fast"]), st.integers(32, 90), st.integers(0, 99), st.integers(1, 4)
)
def test_a_plan_covers_each_epoch_and_can_be_entered_anywhere(kind, samples, seed, hold):
    changes = {"max_steps": None, "epochs": 3, "warmup_epochs": 1, "shape_steps": hold, "generated_length": samples}
    plan = runs.job(kind, seed=seed, **changes).feed.plan
    steps = [plan.step(number) for number in range(plan.steps)]
    for epoch in range(3):
        seen = np.concatenate([plan.indices(step) for step in steps if step.epoch == epoch])
        assert len(set(seen)) == min(samples, len(seen)) > samples - 8
    assert all(step.shape == steps[number - number % hold].shape in plan.shapes() for number, step in enumerate(steps))
    sizes = np.array([step.shape.batch for step in steps])
    assert [step.progress for step in steps] == pytest.approx((sizes.cumsum() - sizes) / sizes.sum())
    other = pickle.loads(pickle.dumps(plan))
    for number in reversed(range(plan.steps)):
        assert np.array_equal(other.indices(other.step(number)), plan.indices(steps[number]))


@pytest.mark.parametrize("kind", ["multiscale", "views"])
def test_ranks_agree_on_shapes_and_share_the_samples_out(kind):
    feed = runs.job(kind, gradient_accumulation_count=4, max_steps=20).feed
    assert len({feed.step(number).shape for number in range(20)}) >= 3
    for number in range(20):
        whole, *parts = (sum(feed.tickets([number], *which), []) for which in ((0, 1), (0, 2), (1, 2)))  # noqa: RUF017
        assert (
            parts[0] + parts[1] == whole and len({ticket.sample for ticket in whole}) == feed.step(number).shape.batch
        )


def test_growth_and_repeats():
    changes = {
        "scale_inc": True,
        "ep_intervals": [2],
        "num_repeats": 2,
        "max_steps": None,
        "epochs": 6,
        "warmup_epochs": 1,
    }
    feed = runs.job("multiscale", **changes).feed
    steps = [feed.step(number) for number in range(feed.steps)]
    assert max(step.shape.height for step in steps if step.epoch < 2) == 40
    assert max(step.shape.height for step in steps) == max(shape.height for shape in feed.shapes) == 80
    batch = feed.collate(next(feed.tickets([0])))
    assert batch["index"][0] == batch["index"][1] and not torch.equal(*batch["pixels"][:2])


@pytest.mark.parametrize("steps", [1, 2, 7, 100])
def test_a_rising_run_ends_at_full_size_however_long_it_is(steps):
    settings = {"generated_data": True, "max_steps": steps, "device": "cpu", "sampler": "rising"}
    job = runs.load_job(None, "mae_base_fast", settings)
    sides = [job.feed.step(number).shape.height for number in range(steps)]
    assert sides == sorted(sides) and sides[-1] == 224 and (steps < 7 or sides[0] < 160)


def test_repeats_are_seldom_mixed_with_themselves():
    tickets = list(runs.job("classifier", num_repeats=2).feed.tickets(range(6)))
    pairs = np.array([[ticket.sample for ticket in step] for step in tickets]).reshape(-1, 2)
    assert (pairs[:, 0] == pairs[:, 1]).mean() < 0.4 and len(set(pairs.flat)) == 24


def test_several_clips_of_a_video_differ():
    feed = runs.job("vjepa", num_clips=2, generated_length=4, crop_scale=(1, 1), hflip=0).feed
    batch = feed.collate(next(feed.tickets([0])))
    assert sorted(batch["index"].tolist()) == [0, 0, 1, 1, 2, 2, 3, 3]
    assert not torch.equal(*batch["pixels"][batch["index"] == 0])


def test_a_batch_may_span_steps():
    feed = runs.job("classifier").feed
    first, second = feed.tickets([3, 4])
    apart = [feed.collate(first), feed.collate(second)]
    for name, field in feed.collate(first[5:] + second[:3]).items():
        assert torch.equal(field, torch.cat([apart[0][name][5:], apart[1][name][:3]]))


@quick
@given(st.integers(1, 600), st.integers(1, 600), st.integers(0, 99))
def test_a_random_box_fits(height, width, seed):
    box = random_box((height, width), (0.2, 1), (3 / 4, 4 / 3), Draws(seed).uniform(CROP_DRAWS)[0].tolist())
    assert 0 <= box.top < box.top + box.height <= height and 0 <= box.left < box.left + box.width <= width


def test_random_boxes_are_distributed_as_torchvisions():
    torch.manual_seed(0)
    options = (0.2, 1), (3 / 4, 4 / 3)
    theirs = np.array(
        [transforms.RandomResizedCrop.get_params(torch.empty(1, 333, 500), *options) for _ in range(2000)]
    )
    ours = np.array([random_box((333, 500), *options, row) for row in Draws(range(2000)).uniform(CROP_DRAWS).tolist()])
    assert (abs(ours.mean(0) - theirs.mean(0)) < 5 * theirs.std(0) / 1000**0.5).all()
    assert ours.std(0) == pytest.approx(theirs.std(0), rel=0.1)


def test_a_flip_mirrors_pictures_and_clips():
    draws = Draws(0).uniform(CROP_DRAWS)[0].tolist()
    for item, frames in ((ArrayPicture(NOISE), 0), (generated_splits(1, True).train.open(0), 4)):
        plain, flipped = (
            TrainingViews(hflip=chance).choose(item, Shape(16, 24, frames, 1), draws).of(item) for chance in (0, 1)
        )
        assert np.array_equal(flipped, plain[..., ::-1, :])


def evaluation_crop(item, shape):
    return EvaluationViews(shape).choose(item).of(item)


def test_the_evaluation_crop_is_torchvisions():
    plain = transforms.Compose([transforms.Resize(36, transforms.InterpolationMode.BICUBIC), transforms.CenterCrop(32)])
    for pixels in (NOISE, NOISE.transpose(1, 0, 2)):
        ours = evaluation_crop(ArrayPicture(pixels), Shape(32, 32, 0, 1))
        assert abs(ours.astype(int) - np.asarray(plain(Image.fromarray(pixels)))).max() <= 1
    assert evaluation_crop(ArrayPicture(np.zeros((1, 50_000, 3), np.uint8)), Shape(16, 48, 0, 1)).shape == (16, 48, 3)


def test_erasing_with_noise_is_standard_normal_to_the_encoder():
    erase = Augment(AugmentSettings(aa=None, reprob=1), [0.5] * 3, [0.1] * 3)
    (erased,) = erase([np.zeros((200, 200, 3), np.uint8)], Draws(0))
    noise = (erased[erased.any(-1)] / 255 - 0.5) / 0.1
    assert (noise.mean(), noise.std()) == pytest.approx((0, 1), abs=0.05)


def test_erasing():
    erase = Augment(AugmentSettings(aa=None, remode="const"), IMAGENET_MEAN, IMAGENET_STD)
    erased = np.array(erase([np.zeros((40, 40, 3), np.uint8)] * 400, Draws(range(400))))
    shares = erased.any(-1).mean((1, 2))
    assert 0.18 < (shares > 0).mean() < 0.32 and 0.25 < shares.max() < 0.37
    assert erased.max((0, 1, 2)).tolist() == [124, 116, 104]


def test_a_clips_frames_are_augmented_alike():
    augment = Augment(AugmentSettings(reprob=0, color_jitter=0.4), IMAGENET_MEAN, IMAGENET_STD)
    for first, second in augment([np.stack([NOISE, NOISE])] * 8, Draws(range(8))):
        assert np.array_equal(first, second) and not np.array_equal(first, NOISE)


def test_drop_path_rises_with_depth_and_keeps_the_mean():
    factors = drop_path_field(0.4, 3, Draws(range(5000)))
    assert (factors == 0).mean((0, 2)) == pytest.approx([0, 0.2, 0.4], abs=0.02)
    assert factors.mean() == pytest.approx(1, abs=0.02)


def test_a_generated_videos_label_is_its_motion():
    source = generated_splits(16, video=True).train
    for index, label in enumerate(source.targets.numbers):
        before, after = source.open(index).crop([20, 32], Box(0, 0, 32, 32), (32, 32)).astype(float)
        shifts = [(y, x) for y in range(-9, 10) for x in range(-9, 10)]
        y, x = min(shifts, key=lambda shift: abs(np.roll(before, shift, (0, 1)) - after).mean())
        assert round(np.arctan2(y, x) / (np.pi / 4)) % 8 == label
