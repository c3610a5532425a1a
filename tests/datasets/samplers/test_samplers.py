import pickle
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from maskwork.datasets.samplers.multiscale import GrowingScales, MultiScaleBatchSampler, shape_table
from maskwork.datasets.samplers.order import EpochOrder
from maskwork.datasets.samplers.views import AspectViewBatchSampler, ratio_probabilities, round_to_multiple
from maskwork.errors import UserError

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def multiscale(samples=200, **options):
    return MultiScaleBatchSampler(samples, **{"batch_size": 8, "is_training": True, **options})


def views(samples=200, **options):
    defaults = {"batch_size": 8, "pool_size": 5, "min_view_size": 2, "max_view_size": 6}
    return AspectViewBatchSampler(range(samples), **{**defaults, **options})


def epoch(sampler, number=0, start=0):
    sampler.set_epoch(number, start)
    batches = list(sampler)
    assert len(batches) == len(sampler)
    return batches


def column(batches, field):
    return [item[field] for batch in batches for item in batch]


def test_an_epoch_is_shuffled_repeated_and_cut():
    order = EpochOrder(0).of(50, 0)
    assert sorted(order) == list(EpochOrder(0, shuffle_from=1).of(50, 0)) == list(range(50))
    assert list(order) != list(EpochOrder(0).of(50, 1)) and list(order) != list(EpochOrder(1).of(50, 0))
    assert list(EpochOrder(0, 3).of(50, 0)) == list(order.repeat(3))
    assert list(EpochOrder(0, 3, truncated=True).of(50, 0)) == list(order.repeat(3)[:50])


@pytest.mark.parametrize(
    ("base", "low", "high", "divisor", "batch", "growth", "expected"),
    [
        (256, 160, 320, 32, 128, 0, {160: 327, 192: 227, 256: 128, 288: 101, 320: 81}),
        (256, 160, 320, 32, 128, 1, {256: 128, 320: 81, 416: 48, 480: 36, 576: 25, 640: 20}),
        (224, 128, 320, 32, 128, 0, {128: 392, 192: 174, 224: 128, 288: 77, 320: 62}),
        (224, 128, 320, 32, 128, 0.25, {160: 250, 224: 128, 288: 77, 352: 51, 416: 37}),
        (32, 16, 48, 4, 256, 0, {16: 1024, 24: 455, 32: 256, 40: 163, 48: 113}),
    ],
)
def test_square_shape_tables(base, low, high, divisor, batch, growth, expected):
    sizes = {"base": base, "batch_size": batch, "max_n_scales": 5, "check_scale": divisor}
    table = GrowingScales((low, low), (high, high), [40], growth, growth, **sizes).tables[1]
    assert table == [(side, side, size) for side, size in expected.items()]


def test_a_rectangular_shape_table():
    table = shape_table(
        base=(192, 320), batch_size=32, min_size=(128, 192), max_size=(256, 512), max_n_scales=5, check_scale=32
    )
    assert table == [(128, 192, 80), (160, 288, 42), (192, 320, 32), (224, 352, 24), (256, 448, 17)]


def test_a_base_unlike_the_range_gets_its_own_row():
    sizes = [shape[:2] for shape in multiscale(crop_size_height=160, crop_size_width=300).table]
    assert sizes == [(160, 160), (160, 288), (192, 192), (256, 256), (288, 288), (320, 320)]


def test_the_number_of_multiscale_batches():
    sampler, lengths = multiscale(10_000, batch_size=128), []
    for number in range(200):
        sampler.set_epoch(number)
        lengths.append(len(sampler))
    assert np.mean(lengths) == pytest.approx(58.5, abs=5 * 4.6 / np.sqrt(200))


def test_growth_follows_from_the_epoch():
    stepped, resumed, fixed = multiscale(scale_inc=True), multiscale(scale_inc=True), multiscale()
    for number in (39, 40, 40):
        stepped.update_scales(number)
    resumed.set_epoch(41)
    fixed.set_epoch(41)
    assert stepped.table == resumed.table and (stepped.table[-1][0], fixed.table[-1][0]) == (640, 320)
    assert set(stepped.shapes()) == {*stepped.table, *fixed.table}
    assert epoch(stepped, 39) == epoch(fixed, 39)


@pytest.mark.parametrize("shards", [{}, {"use_shards": True, "ranks_per_node": 2}])
def test_evaluation_sees_each_sample_once_at_the_base_size(shards):
    options = {"is_training": False, "scale_inc": True, **shards}
    assert column(epoch(multiscale(103, **options), 50), 2) == list(range(103))
    batches = [batch for rank in range(3) for batch in epoch(multiscale(103, rank=rank, world_size=3, **options), 50)]
    assert sorted(column(batches, 2)) == list(range(103))
    assert {*column(batches, 0), *column(batches, 1)} == {256}


def test_repeats_and_late_shuffling():
    sampler = multiscale(num_repeats=2, start_shuffling_from_epoch=1)
    assert column(epoch(sampler, 0), 2)[:400] == list(np.arange(200).repeat(2))
    shuffled = column(epoch(sampler, 1), 2)[:400]
    assert shuffled[::2] == shuffled[1::2] != list(range(200))
    assert len(set(column(epoch(multiscale(num_repeats=2, truncated_repeat_aug_sampler=True)), 2))) == 100


def test_a_node_keeps_its_shard():
    def seen(ranks, number, **options):
        layout = {"world_size": 6, "use_shards": True, "ranks_per_node": 4, **options}
        return [index for rank in ranks for index in column(epoch(multiscale(120, rank=rank, **layout), number), 2)]

    assert set(seen(range(4), 0)) == set(seen(range(4), 1)) == set(range(80))
    assert set(seen([4, 5], 1)) == set(range(80, 120))
    assert seen([5], 1, disable_shuffle_sharding=True)[:20] == list(range(81, 120, 2))


@quick
@given(st.integers(1, 150), st.integers(1, 9), st.integers(1, 6), st.integers(0, 8), st.integers(1, 3))
def test_multiscale_ranks_agree_on_full_batches_and_cover_the_data(samples, batch, world, per_node, repeats):
    options = {"use_shards": True, "ranks_per_node": per_node} if per_node else {}
    samplers = [
        multiscale(samples, batch_size=batch, rank=rank, world_size=world, num_repeats=repeats, **options)
        for rank in range(world)
    ]
    plans = [epoch(sampler) for sampler in samplers]
    shapes = {tuple((*batch[0][:2], len(batch)) for batch in plan) for plan in plans}
    assert len(shapes) == 1 and set(shapes.pop()) <= set(samplers[0].shapes())
    seen = [set(column(plan, 2)) for plan in plans]
    assert set.union(*seen) == set(range(samples))
    assert repeats > 1 or sum(map(len, seen)) < samples + world


def test_ratio_probabilities():
    assert ratio_probabilities(1) == pytest.approx([1])
    assert ratio_probabilities(2) == pytest.approx([2 / 3, 1 / 3])
    assert ratio_probabilities(5) == pytest.approx([2 / 7] * 2 + [1 / 7] * 3)
    assert ratio_probabilities(10) == pytest.approx([2 / 15] * 5 + [1 / 15] * 5)
    assert ratio_probabilities(3, [1, 0, 3]) == pytest.approx([0.25, 0, 0.75])


def test_ratios_and_view_counts_have_their_distributions():
    batches = epoch(views(20_000, batch_size=1, pool_size=10, min_view_size=4, max_view_size=64))
    counts = column(batches, 2)
    assert np.bincount(column(batches, 1)) / 20_000 == pytest.approx(ratio_probabilities(10), abs=0.012)
    assert np.mean(counts) == pytest.approx(34, abs=5 * 17.6 / np.sqrt(20_000))
    assert (min(counts), max(counts)) == (4, 64)


def test_listed_view_counts_and_weights_give_few_shapes():
    sampler = views(min_view_size=None, max_view_size=None, view_counts=[2, 8], pool_size=3, ratio_weights=[1, 0, 1])
    assert sorted({batch[0][1:] for batch in epoch(sampler)}) == sampler.shapes() == [(0, 2), (0, 8), (2, 2), (2, 8)]


def test_the_last_short_batch_is_dropped_or_kept():
    assert [len(batch) for batch in epoch(views(103))] == [8] * 12
    assert [len(batch) for batch in epoch(views(103, drop_last=False))] == [8] * 12 + [7]
    assert [round_to_multiple(103, 8), round_to_multiple(103, 8, up=True), round_to_multiple(96, 8, up=True)] == [
        96,
        104,
        96,
    ]


@quick
@given(st.integers(24, 150), st.integers(1, 6), st.integers(1, 4), st.booleans())
def test_view_ranks_share_shapes_and_no_samples(samples, batch, world, drop_last):
    plans = [
        epoch(views(samples, batch_size=batch, rank=r, world_size=world, drop_last=drop_last)) for r in range(world)
    ]
    assert len({len(plan) for plan in plans}) == 1
    for step in zip(*plans):
        assert all(step) and len({item[1:] for batch in step for item in batch}) == 1
    seen = [index for plan in plans for index in column(plan, 0)]
    assert len(seen) == len(set(seen)) > samples - (batch * world if drop_last else world)


@pytest.mark.parametrize("make", [multiscale, views])
def test_an_epoch_is_a_function_of_seed_and_number(make):
    state, sampler = random.getstate(), make()
    batches = epoch(sampler, 3)
    assert random.getstate() == state
    assert all(type(value) is int for value in batches[0][0])
    assert [batch for batch in sampler if random.random() < 2] == batches, "other users of `random` change nothing"
    assert list(pickle.loads(pickle.dumps(sampler))) == batches
    assert epoch(make(), 3, start=5) == batches[5:]
    for other in (epoch(make(), 4), epoch(make(seed=1), 3)):
        assert all(column(other, field)[:150] != column(batches, field)[:150] for field in range(3))


class Echo:
    def __getitem__(self, key):
        return torch.tensor(key)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("make", [multiscale, views])
def test_a_plain_loader_takes_the_sampler(make, workers):
    sampler = make(60)
    batches = epoch(sampler)
    loader = DataLoader(Echo(), batch_sampler=sampler, num_workers=workers)
    assert len(loader) == len(batches)
    assert [list(map(tuple, batch.tolist())) for batch in loader] == batches


@pytest.mark.parametrize(
    ("make", "options", "named"),
    [
        (multiscale, {"samples": 0}, "n_data_samples"),
        (multiscale, {"batch_size": 0, "is_training": False}, "batch_size"),
        (multiscale, {"min_crop_size_width": 400}, "min_crop_size_width"),
        (multiscale, {"scale_inc": True, "min_scale_inc_factor": 4}, "min_scale_inc_factor"),
        (multiscale, {"max_scale_inc_factor": -1}, "max_scale_inc_factor"),
        (multiscale, {"num_repeats": 0}, "num_repeats"),
        (multiscale, {"rank": 2, "world_size": 2}, "rank"),
        (multiscale, {"rank": 0, "world_size": 2, "use_shards": True}, "ranks_per_node"),
        (multiscale, {"disable_shuffle_sharding": True}, "use_shards"),
        (views, {"world_size": 2}, "rank"),
        (views, {"pool_size": 0}, "pool_size"),
        (views, {"min_view_size": 9}, "max_view_size"),
        (views, {"view_counts": [2]}, "view_counts"),
        (views, {"ratio_weights": [1, 2]}, "ratio_weights"),
        (views, {"samples": 7}, "batch_size"),
    ],
)
def test_mistakes_name_the_parameter(make, options, named):
    with pytest.raises(UserError, match=named):
        make(**options)


def test_the_view_sampler_needs_an_epoch():
    with pytest.raises(ValueError, match="set_epoch"):
        list(views())
