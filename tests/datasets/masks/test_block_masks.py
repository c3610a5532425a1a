"""The static maskers. The expected statistics were measured on the reference implementations, faults removed."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maskwork.datasets.draws import Draws
from maskwork.datasets.masks import blocks
from maskwork.datasets.masks.multiblock import MultiBlockMasker
from maskwork.datasets.masks.multiblock3d import MultiBlock3DMasker
from maskwork.errors import UserError
from maskwork.jobs.methods import Ijepa

SHORT = {"num_blocks": 8, "spatial_scale": (0.15, 0.15), "aspect_ratio": (0.75, 1.5)}
LONG = {"num_blocks": 2, "spatial_scale": (0.7, 0.7), "aspect_ratio": (0.75, 1.5)}
quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)
shares = st.tuples(st.floats(0.02, 1), st.floats(0.02, 1)).map(sorted)


def image_masker(grid, **changes):
    return MultiBlockMasker(grid, **{**Ijepa().model_dump(exclude={"ema", "init", "rescale_blocks"}), **changes})


def draws(step, batch):
    return Draws(step), Draws(step, np.arange(batch))


def membership(fields, kind, tokens, config=0):
    """bool [B, blocks, N], after checking the form of the field."""
    indices, valid = fields[f"{kind}_{config}"], fields[f"{kind}_valid_{config}"]
    assert indices.dtype == np.int64 and valid.dtype == bool and indices.shape == valid.shape
    assert indices.min() >= 0 and indices.max() < tokens
    assert valid[..., 0].all() and (valid[..., :-1] >= valid[..., 1:]).all()
    assert (np.diff(indices)[valid[..., 1:]] > 0).all()
    member = np.zeros((*indices.shape[:2], tokens), bool)
    np.put_along_axis(member, indices, True, axis=-1)
    assert (member.sum(-1) == valid.sum(-1)).all(), "padding must name no token of its own"
    return member


def assert_mean(per_batch, mean, sd):
    assert np.mean(per_batch) == pytest.approx(mean, abs=5 * sd / np.sqrt(len(per_batch)))


@pytest.mark.parametrize(
    ("side", "target", "before", "after", "full_squares"),
    [(16, (44.4, 4.6), (119.1, 22.6), (77.2, 16.7), 0.39), (14, (33.6, 3.4), (90.8, 17.9), (59.1, 13.3), 0.45)],
)
def test_image_mask_statistics(side, target, before, after, full_squares):
    masker = image_masker(side)
    counts = [[region.sum(-1) for region in masker.draw(*draws(step, 128))] for step in range(300)]
    assert_mean([targets.mean() for _, targets in counts], *target)
    assert_mean([contexts.mean() for contexts, _ in counts], *before)
    assert_mean([contexts.min() for contexts, _ in counts], *after)
    assert masker(*draws(0, 128), static=False)["context_0"].shape == (128, 1, counts[0][0].min())
    assert_mean(masker.sizes(Draws(np.arange(300)))[:, 0] == side, full_squares, 0.5)


@pytest.mark.parametrize(
    ("side", "config", "before", "context_after", "target_after"),
    [
        (14, SHORT, (585, 120), (365, 62), (751, 66)),
        (14, LONG, (296, 113), (101, 41), (1104, 47)),
        (16, SHORT, (783, 155), (503, 79), (967, 88)),
        (16, LONG, (386, 144), (130, 54), (1441, 45)),
    ],
)
def test_video_mask_statistics(side, config, before, context_after, target_after):
    tubes, tokens = MultiBlock3DMasker((8, side, side), [config]).tubes[0], 8 * side * side
    contexts = np.array([tubes.draw(*draws(step, 24)).context.sum((1, 2)) for step in range(600)])
    assert_mean(contexts.mean(1), *before)
    assert_mean(contexts.min(1), *context_after)
    assert_mean(tokens - contexts.max(1), *target_after)
    cut = [selection.indices.shape[-1] for selection in tubes(*draws(0, 24), static=False)]
    assert cut == [contexts[0].min(), tokens - contexts[0].max()]


def test_default_budgets_are_the_median_lengths():
    images = image_masker(14)
    assert images.context_budget == pytest.approx(90, abs=4)
    assert images.target_budget == pytest.approx(35, abs=2)
    fields = MultiBlock3DMasker((8, 14, 14), [SHORT, LONG])(*draws(0, 2))
    lengths = [fields[name].shape[-1] for name in ("context_0", "target_0", "context_1", "target_1")]
    assert lengths == pytest.approx([584, 984, 320, 1248], abs=32)


@pytest.mark.parametrize("allow_overlap", [False, True])
def test_targets_are_cut_out_of_the_context_unless_overlap_is_allowed(allow_overlap):
    fields = image_masker(14, nenc=2, allow_overlap=allow_overlap)(*draws(0, 64))
    context, target = (membership(fields, kind, 196).any(1) for kind in ("context", "target"))
    assert (context & target).any() == allow_overlap


def test_scale_and_ratio_are_drawn_apart():
    shape = image_masker(16).target_shape
    seen = np.unique(shape.draw(Draws(np.arange(50_000))), axis=0)
    assert len(seen) >= 12
    np.testing.assert_array_equal(seen, shape.possible())


def test_every_token_can_be_context_and_target():
    masker = image_masker(14)
    fields = masker(*draws(0, 512))
    assert all(membership(fields, kind, 196).any((0, 1)).all() for kind in ("context", "target"))


def test_the_cut_favours_no_part_of_the_image():
    masker = image_masker(16)
    kept = sum(membership(masker(*draws(n, 128), static=False), "context", 256).sum((0, 1)) for n in range(20))
    assert kept[128:].sum() / kept[:128].sum() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("limit", [{}, {"max_keep": 64}])
def test_the_cut_favours_no_part_of_the_clip(limit):
    fields = MultiBlock3DMasker((8, 14, 14), [{**SHORT, **limit}])(*draws(0, 256), static=False)
    for kind in ("context", "target"):
        per_slice = membership(fields, kind, 1568).reshape(256, 8, -1).sum((0, 2))
        assert per_slice.min() > 0.85 * per_slice.max()


def test_configs_draw_their_sizes_apart():
    masker = MultiBlock3DMasker((1, 14, 14), [{"spatial_scale": 0.3}] * 2)
    batches = [masker(*draws(step, 1), static=False) for step in range(100)]
    heights = [[np.ptp(fields[f"target_{config}"] // 14) for fields in batches] for config in range(2)]
    assert abs(np.corrcoef(heights)[0, 1]) < 0.35


@pytest.mark.parametrize("attempts", [1, 2, 32])
def test_a_sample_does_not_depend_on_its_neighbours_or_fail_when_unlucky(attempts, monkeypatch):
    cases = [
        (image_masker(7, min_keep=5, enc_mask_scale=(0.4, 0.6), nenc=2, context_budget=49), 49, 5),
        (image_masker(8, min_keep=4), 64, 4),
        (MultiBlock3DMasker((4, 4, 4), [LONG, SHORT]), 64, 0),
        (MultiBlock3DMasker((2, 2, 2), [SHORT]), 8, 0),
    ]
    monkeypatch.setattr(blocks, "ATTEMPTS", attempts)
    rows = np.array([40, 3, 17])
    for masker, tokens, min_keep in cases:
        for step in range(8):
            step_draws, sample_draws = draws(step, 64)
            fields = masker(step_draws, sample_draws)
            context, target = (membership(fields, kind, tokens) for kind in ("context", "target"))
            assert context.sum(-1).min() > min_keep and not (context.any(1) & target.any(1)).any()
            for name, part in masker(step_draws, sample_draws.rows(rows)).items():
                np.testing.assert_array_equal(part, fields[name][rows])


def test_masks_of_one_token():
    fields = MultiBlock3DMasker((1, 1, 2), [{"spatial_scale": 0.5, "aspect_ratio": 1}])(*draws(0, 8), static=False)
    assert (fields["context_0"] + fields["target_0"] == np.ones((8, 1, 1))).all()


@pytest.mark.parametrize("static", [False, True])
def test_limits_complements_and_the_swap(static):
    def masks(**options):
        fields = MultiBlock3DMasker((4, 8, 8), [{**SHORT, **options}])(*draws(0, 16), static=static)
        return membership(fields, "context", 256), membership(fields, "target", 256)

    context, target = masks(max_keep=20, max_temporal_keep=0.5, full_complement=True)
    assert context.sum(-1).max() == 20 and not context[..., 128:].any() and (context ^ target).all()
    context, target = masks(pred_full_complement=True)
    assert (context ^ target).all()
    np.testing.assert_array_equal(masks(inv_block=True), masks()[::-1])


def test_a_static_complement_takes_no_hidden_token_into_the_context():
    tubes = MultiBlock3DMasker((4, 8, 8), [{**SHORT, "pred_full_complement": True}]).tubes[0]
    _, target = tubes(*draws(0, 16), static=True)
    np.testing.assert_array_equal(target.complement(256), tubes.draw(*draws(0, 16)).context)


def test_temporal_scale_sets_the_length_of_a_box():
    fields = MultiBlock3DMasker((8, 4, 4), [{"temporal_scale": 0.4, "spatial_scale": 1, "aspect_ratio": 1}])(
        *draws(0, 64)
    )
    slices = membership(fields, "target", 128).reshape(64, 8, 16).all(-1)
    assert (slices.sum(1) == 3).all() and slices.any(0).all()


@pytest.mark.parametrize("swap", [False, True])
def test_given_budgets_are_the_lengths_of_the_outputs(swap):
    config = {**SHORT, "context_budget": 7, "target_budget": 900, "inv_block": swap}
    fields = MultiBlock3DMasker((2, 8, 8), [config])(*draws(0, 3))
    assert (fields["context_0"].shape, fields["target_0"].shape) == ((3, 1, 7), (3, 1, 128))


@pytest.mark.parametrize(
    ("grid", "options", "named"),
    [
        (8, {}, "min_keep to 7"),
        (6, {}, "min_keep"),
        (14, {"pred_mask_scale": (0.5, 1.0)}, "pred_mask_scale"),
        (14, {"pred_mask_scale": (0.3, 0.4), "npred": 60}, "npred"),
        (14, {"enc_mask_scale": (0.01, 1.0)}, "enc_mask_scale"),
        (14, {"enc_mask_scale": (0.9, 0.8)}, "enc_mask_scale"),
        (14, {"pred_mask_scale": (0.2, 1.5)}, "pred_mask_scale"),
        (14, {"aspect_ratio": (0, float("nan"))}, "aspect_ratio"),
        (14, {"nenc": 0}, "nenc"),
        (14, {"target_budget": 0}, "target_budget"),
    ],
)
def test_impossible_image_settings_are_refused(grid, options, named):
    with pytest.raises(UserError, match=named):
        image_masker(grid, **options)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"spatial_scale": (0.5, 1.0)}, "spatial_scale"),
        ({**LONG, "num_blocks": 40}, "num_blocks"),
        ({"temporal_scale": (1, 2)}, "temporal_scale"),
        ({"max_temporal_keep": 0}, "max_temporal_keep"),
        ({"max_keep": 0}, "max_keep"),
        ({"num_block": 2}, "Unknown key 'num_block'"),
        ({"pred_full_complement": True, "full_complement": True}, "against full_complement"),
        ({"pred_full_complement": True, "max_keep": 9}, "max_keep"),
        ({"pred_full_complement": True, "max_temporal_keep": 0.5}, "max_temporal_keep"),
        ({"full_complement": True, "target_budget": 9}, "target_budget"),
    ],
)
def test_impossible_video_settings_are_refused(config, named):
    with pytest.raises(UserError, match=rf"cfgs_mask\[1\].*{named}"):
        MultiBlock3DMasker((4, 8, 8), [SHORT, config])


@quick
@given(st.tuples(st.integers(3, 9), st.integers(3, 9)), shares, st.floats(0.05, 0.4), st.integers(1, 4), st.booleans())
def test_accepted_image_settings_always_work(grid, context_scale, target_scale, count, static):
    try:
        masker = image_masker(grid, enc_mask_scale=context_scale, pred_mask_scale=target_scale, npred=count, min_keep=0)
    except UserError as error:
        assert "pred_mask_scale" in str(error)
        return
    for step in range(3):
        fields = masker(*draws(step, 16), static=static)
        context, target = (membership(fields, kind, np.prod(grid)) for kind in ("context", "target"))
        assert target.shape[1] == count and not (context & target).any()


@quick
@given(st.tuples(*[st.integers(1, 5)] * 3), shares, shares, st.integers(1, 6), st.floats(0.1, 1), st.booleans())
def test_accepted_video_settings_always_work(grid, space, time, count, early, static):
    config = {"spatial_scale": space, "temporal_scale": time, "num_blocks": count, "max_temporal_keep": early}
    try:
        masker = MultiBlock3DMasker(grid, [config])
    except UserError as error:
        assert "spatial_scale" in str(error)
        return
    for step in range(3):
        fields = masker(*draws(step, 16), static=static)
        assert not (membership(fields, "context", np.prod(grid)) & membership(fields, "target", np.prod(grid))).any()
