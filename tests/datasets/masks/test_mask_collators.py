import copy
import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from maskwork.datasets.masks.collators import MultiBlock3DMaskCollator, MultiBlockMaskCollator
from maskwork.errors import UserError

IMAGES = [(torch.zeros(3, 2, 2), n) for n in range(24)]
CLIPS = [([torch.zeros(3, frames, 2, 2)], n, [np.arange(frames)]) for n, frames in enumerate([4, 8, 8] * 8)]


def for_clips(**options):
    return MultiBlock3DMaskCollator([{"num_blocks": 2}, {}], [8, 16, 4], [128, 112], **options)


both = pytest.mark.parametrize(("make", "samples"), [(MultiBlockMaskCollator, IMAGES), (for_clips, CLIPS)])


def plain(value):
    return value.tolist() if torch.is_tensor(value) else [plain(item) for item in value]


def epoch(collator, samples, workers=0):
    return plain(DataLoader(samples, batch_size=6, collate_fn=collator, num_workers=workers))


def test_images_come_with_lists_of_contexts_and_targets():
    (pixels, labels), contexts, targets = MultiBlockMaskCollator([224, 160], 16, nenc=2, npred=3)(IMAGES[:5])
    assert pixels.shape == (5, 3, 2, 2) and labels.tolist() == [0, 1, 2, 3, 4]
    assert (len(contexts), len(targets)) == (2, 3)
    assert all(mask.dtype == torch.int64 and mask.shape[0] == 5 and mask.max() < 140 for mask in contexts + targets)
    for row in torch.cat(targets):
        assert len(row) == len((row // 10).unique()) * len((row % 10).unique()), "a target is a whole rectangle"


def test_clips_are_grouped_in_the_order_of_the_listed_lengths():
    groups = for_clips()(CLIPS[:6])
    assert [batch[1].tolist() for batch, _, _ in groups] == [[1, 2, 4, 5], [0, 3]]
    for (batch, contexts, targets), slices in zip(groups, [4, 2]):
        assert [len(mask) for mask in contexts + targets] == [len(batch[1])] * 4
        assert max(mask.max() for mask in contexts + targets) // 56 == slices - 1


def test_the_static_form_keeps_its_shapes_and_marks_padding():
    images, clips = MultiBlockMaskCollator(static=True, context_budget=150, target_budget=20), for_clips(static=True)
    for _ in range(3):
        _, contexts, targets, contexts_valid, targets_valid = images(IMAGES)
        assert contexts[0].shape == contexts_valid[0].shape == (24, 150) and not contexts_valid[0].all()
        assert targets[3].shape == (24, 20) and targets_valid[3].all()
    shapes = {tuple(mask.shape for masks in clips(CLIPS)[0][1:] for mask in masks) for _ in range(5)}
    assert [len(shape) for shape in shapes] == [8]


@both
def test_masks_depend_on_the_seed_and_not_on_the_workers(make, samples):
    alone = epoch(make(), samples)
    assert epoch(make(), samples, workers=2) == alone
    assert epoch(make(seed=1), samples) != alone


def test_block_sizes_depend_on_the_seed():
    collators = [MultiBlockMaskCollator(seed=seed) for seed in range(2)]
    first, second = ([collator(IMAGES[:1])[2][0].shape for _ in range(20)] for collator in collators)
    assert first != second and len(set(first)) > 2


@both
def test_a_collator_resumes_from_a_start_from_steps_or_from_a_copy(make, samples):
    collator, stepped = make(), make()
    for _ in range(3):
        collator(samples[:1])  # only one of the clip lengths occurs
        stepped.step()
    others = [make(start=3), stepped, copy.deepcopy(collator), pickle.loads(pickle.dumps(collator))]
    expected = plain(collator(samples))
    assert all(plain(other(samples)) == expected for other in others)


def test_samples_may_carry_their_step_and_position():
    collator = MultiBlockMaskCollator(static=True)
    samples = [{"step": 7, "position": n} for n in range(6)]
    whole, half = collator(samples), collator(samples[3:])
    assert torch.equal(whole[1][0][3:], half[1][0])
    assert plain(whole[1:]) == plain(MultiBlockMaskCollator(static=True, start=7)(IMAGES[:6])[1:])


@both
def test_global_random_state_is_left_alone(make, samples):
    def state():
        return random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().tolist()

    before = state()
    make()(samples)
    assert state() == before


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        (lambda: MultiBlockMaskCollator(225), "input_size"),
        (lambda: MultiBlockMaskCollator(patch_size=0), "patch_size"),
        (lambda: MultiBlockMaskCollator(context_budget=50), "static=True"),
        (lambda: MultiBlock3DMaskCollator([{"target_budget": 50}], [4]), "static=True"),
        (lambda: MultiBlock3DMaskCollator([{}], [4], 100), "crop_size"),
        (lambda: MultiBlock3DMaskCollator([{}], [1]), "tubelet_size"),
        (lambda: MultiBlock3DMaskCollator([{}], [5]), "tubelet_size"),
        (lambda: MultiBlock3DMaskCollator([{}], []), "dataset_fpcs"),
        (lambda: MultiBlock3DMaskCollator([], [4]), "cfgs_mask"),
        (lambda: MultiBlock3DMaskCollator([{}], [4])(CLIPS), "8 frames.*dataset_fpcs"),
    ],
)
def test_mistakes_name_the_parameter(mistake, named):
    with pytest.raises(UserError, match=named):
        mistake()
