"""The method `contrast` against a plain SimCLR, and the views that it is fed."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from maskwork.core.methods.contrast import recoloured
from maskwork.datasets.decode.base import Box
from maskwork.datasets.decode.images import open_picture
from maskwork.datasets.decode.jpeg.picture import JpegPicture
from maskwork.datasets.draws import Draws
from maskwork.datasets.masks.detail import DetailMasker
from maskwork.datasets.transforms.colours import ColourChanges
from maskwork.errors import UserError
from tests import runs


def first_batch(**settings):
    job = runs.job("contrast", **settings)
    return job, job.feed.collate(next(job.feed.tickets([0])))


@pytest.mark.parametrize("views", [2, 3])
def test_the_loss_is_simclrs_within_each_set(views):
    job, batch = first_batch(set_size=4, views_per_sample=views, colour_change=0, mask_ratio=0.5)
    method, losses = job.build_method(), []
    for pixels, orders in zip(batch["pixels"].split(4), batch["ids_shuffle"].split(4)):
        tokens = method.encoder.embed(pixels.flatten(0, 1))
        tokens = torch.stack([own[[0, *(1 + ids[:8]).tolist()]] for own, ids in zip(tokens, orders.flatten(0, 1))])
        for block in method.encoder.blocks:
            tokens = block(tokens)
        tokens = method.encoder.norm(tokens)
        features = F.batch_norm(torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1), None, None, training=True)
        points = method.projector.fc2(F.batch_norm(method.projector.fc1(features), None, None, training=True).relu())
        for one in range(4 * views):
            others = [other for other in range(4 * views) if other != one]
            logs = (F.cosine_similarity(points[one : one + 1], points[others]) / 0.2).log_softmax(0)
            losses += [-log for log, other in zip(logs, others) if other // views == one // views]
    torch.testing.assert_close(method(batch), torch.stack(losses).mean(), rtol=1e-4, atol=1e-4)


def test_it_learns(tmp_path):
    runs.train("contrast", tmp_path, set_size=8, mask_ratio=0.5, crop_scale=(0.8, 1), generated_length=8, max_steps=60)
    losses = runs.losses(tmp_path)
    assert np.mean(losses[-10:]) < np.mean(losses[:5]) - 0.5


def test_a_micro_batch_that_would_part_a_set_is_refused_with_a_split_that_works():
    with pytest.raises(UserError, match="--batch_size 4 --gradient_accumulation_count 2"):
        runs.job("contrast", set_size=4, batch_size=2)
    assert runs.job("contrast", set_size=4, batch_size=4, gradient_accumulation_count=2).execution.batch.total == 8
    assert runs.job("contrast", set_size=32).execution.batch.total == 8  # the whole batch is then the one set


def test_colours_change_as_their_factors_say_and_grey_stays_grey():
    fields = {name: torch.from_numpy(field) for name, field in ColourChanges(0.4)(Draws(0, np.arange(500))).items()}
    gains, mix = fields["colour_gains"], fields["colour_mix"]
    assert 0.6 <= gains.min() < 0.62 and 1.38 < gains.max() <= 1.4
    grey = torch.tensor([[60.0] * 3, [100.0] * 3]).expand(500, 2, 3)
    wanted = gains[:, :1] * (80 + gains[:, 1:] * torch.tensor([-20.0, 20.0]))
    torch.testing.assert_close(recoloured(grey, gains, mix), wanted[:, :, None].expand(500, 2, 3))
    red = recoloured(torch.tensor([150.0, 80.0, 80.0]).expand(500, 1, 3), torch.ones(500, 2), mix)[:, 0]
    assert 0.15 < (red.std(1) < 0.01).float().mean() < 0.25 and (red[:, 1] - red[:, 2]).abs().max() > 5


def test_deep_and_many_band_images_get_no_change_of_hue(tmp_path):
    for bands in (3, 5):
        (tmp_path / str(bands)).mkdir()
        for number, values in enumerate(np.random.default_rng(0).integers(0, 4000, (8, 24, 24, bands), np.uint16)):
            np.save(tmp_path / f"{bands}/{number}.npy", values)
        job, batch = first_batch(data_path=tmp_path / str(bands))
        method = job.build_method()
        assert batch["pixels"].shape == (8, 2, bands, 32, 32) and "colour_mix" not in method.inputs(batch)
        assert method(batch) != method({**batch, "colour_gains": batch["colour_gains"].flip(2)})


def test_patches_are_kept_at_the_stated_odds():
    pixels = np.zeros((4000, 8, 16, 3), np.uint8)
    pixels[:, :4, :8] = 2  # a standard deviation of 1 in the first patch, and of 0 in the second
    for preference, share in ((0, 1 / 2), (1, 2 / 3), (3, 8 / 9)):
        order = DetailMasker((1, 2), preference)(Draws(0, np.arange(4000)), pixels)["ids_shuffle"]
        assert (order[:, 0] == 0).mean() == pytest.approx(share, abs=0.025)


def test_a_jpeg_is_decoded_once_for_all_its_views(tmp_path, monkeypatch):
    job, decode, calls = runs.job("contrast", data_path=runs.make_pictures(tmp_path, 8)), JpegPicture._decode, []
    monkeypatch.setattr(JpegPicture, "_decode", lambda *arguments: calls.append(1) or decode(*arguments))
    pixels = job.feed.collate(next(job.feed.tickets([0])))["pixels"]
    assert len(calls) == 8 and not any(torch.equal(*views) for views in pixels)


@pytest.mark.parametrize("orientation", [1, 3, 6])
@pytest.mark.parametrize("side", [12, 25, 200])
def test_prepared_crops_are_those_of_separate_decodes(orientation, side, tmp_path):
    exif, coarse = Image.Exif(), np.random.default_rng(0).integers(0, 255, (9, 9, 3), np.uint8)
    exif[274] = orientation
    Image.fromarray(coarse).resize((403, 411), Image.BICUBIC).save(tmp_path / "a.jpg", exif=exif)
    crops = [(Box(37, 101, 170, 180), (side, side)), (Box(150, 13, 160, 190), (side, side))]
    for picture in (open_picture(str(tmp_path / "a.jpg")), open_picture(str(tmp_path / "a.jpg")).held()):
        wanted = [picture.crop(*crop) for crop in crops]
        picture.prepare(crops)
        np.testing.assert_array_equal([picture.crop(*crop) for crop in crops], wanted)


def test_the_views_of_a_tile_are_crops_of_that_tile(tmp_path):
    for number in range(2):
        Image.fromarray(np.indices((250, 250, 3))[number].astype(np.uint8)).save(tmp_path / f"{number}.png")
    pixels = first_batch(data_path=tmp_path, tile=32)[1]["pixels"].flatten(1).int()
    assert (pixels.amax(1) - pixels.amin(1)).max() <= 33 and pixels.amin(1).float().std() > 30


def test_inspect_draws_each_view(tmp_path, cli):
    status, printed, _ = cli("inspect", *runs.flags(runs.settings_of("contrast")), "--output", tmp_path / "v.png")
    assert status == 0 and "[8, 2, 3, 32, 32]" in printed and (tmp_path / "v.png").exists()
