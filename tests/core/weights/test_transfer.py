import pytest
import torch
import torch.nn.functional as F

from maskwork.core.weights.model_file import with_prefix
from maskwork.core.weights.transfer import start_from
from maskwork.errors import UserError
from maskwork.jobs import models
from tests.core.interchange.small import VIDEO, build_method, small_spec, small_weights


@pytest.fixture(autouse=True)
def notices(caplog):
    caplog.set_level("INFO")


def started(weights, spec):
    method = build_method(spec)
    start_from(method, weights, models.encoder_of(weights))
    return method


def assert_same(found, wanted):
    torch.testing.assert_close(dict(found), dict(wanted), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("method", "changes"),
    [("mae", {}), ("classifier", {}), ("jepa", {"class_token": False}), ("jepa", {**VIDEO, "positions": "rotary"})],
)
def test_the_same_method_continues_with_every_weight(method, changes):
    weights = small_weights(method, **changes)
    assert_same(started(weights, weights.spec).state_dict(), weights.tensors)


@pytest.mark.parametrize("pool", ["mean", "cls"])
def test_a_classifier_takes_the_encoder_and_renews_the_norm_only_if_it_averages(pool, caplog):
    mae = small_weights("mae")
    classifier = started(mae, small_spec("classifier", pool, positions="learned"))
    fresh = {"norm.weight": torch.ones(48), "norm.bias": torch.zeros(48)} if pool == "mean" else {}
    assert_same(classifier.encoder.state_dict(), {**with_prefix(models.encoder_of(mae).tensors, "encoder."), **fresh})
    assert "the decoder is dropped; the head is new" in caplog.text


def test_other_classes_get_a_new_head():
    old = small_weights("classifier")
    spec = old.spec.replace(outputs=("a", "b", "c"))
    classifier = started(old, spec)
    assert_same(classifier.encoder.state_dict(), with_prefix(models.encoder_of(old).tensors, "encoder."))
    assert_same(classifier.head.state_dict(), build_method(spec).head.state_dict())


def test_from_jepa_it_is_the_teacher_that_is_taken():
    jepa = small_weights("jepa", class_token=False)
    mae = started(jepa, small_spec("mae", class_token=False))
    assert_same(mae.encoder.state_dict(), with_prefix(jepa.tensors, "teacher."))


def test_jepa_starts_student_and_teacher_from_an_encoder_with_a_class_token(caplog):
    mae = small_weights("mae")
    jepa = started(mae, small_spec("jepa", class_token=False))
    wanted = {
        **with_prefix(models.encoder_of(mae).tensors, "encoder."),
        "pos_embed": mae.tensors["encoder.pos_embed"][:, 1:],
    }
    del wanted["cls_token"]
    assert_same(jepa.encoder.state_dict(), wanted)
    assert_same(jepa.teacher.state_dict(), wanted)
    assert "the class token is dropped; the decoder is new" in caplog.text


def test_positions_are_resized_bicubically(caplog):
    old = small_weights("mae", positions="learned")
    new = started(old, small_spec("mae", positions="learned", input_size=(12, 28)))
    for part in ("encoder", "decoder"):
        before, after = old.tensors[f"{part}.pos_embed"], new.state_dict()[f"{part}.pos_embed"]
        plane = F.interpolate(before[:, 1:].transpose(1, 2).unflatten(2, (4, 4)), (3, 7), mode="bicubic")
        torch.testing.assert_close(after, torch.cat([before[:, :1], plane.flatten(2).transpose(1, 2)], dim=1))
    assert "resized from 4x4 to 3x7" in caplog.text


@pytest.mark.parametrize(
    ("changes", "fault"), [({"depth": 3}, r"blocks\.2\.\S+ is missing"), ({"patch_size": 8}, "proj.weight has shape")]
)
def test_an_encoder_of_other_sizes_is_refused_by_name(changes, fault):
    with pytest.raises(UserError, match=fault):
        started(small_weights("mae"), small_spec("mae", **changes))
