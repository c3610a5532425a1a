"""Every method's IPU form is traced and audited, in half precision. The audit counts on torch 2.0.1, the SDK's."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maskwork
from maskwork.core.measure.familiar import Familiar
from maskwork.core.methods.mae import MAE as MaskedAutoencoder
from maskwork.core.models.forms import SelectByMatmul
from maskwork.core.weights.model_file import Weights, write_model_file
from maskwork.errors import RunFailed
from maskwork.tasks import task_of
from tests.core.backends.ipu import audit
from tests.core.backends.ipu.runs import (
    CLASSIFIER,
    CONTRAST,
    DISTILL,
    IJEPA,
    LOOPED,
    MAE,
    SEGMENTER,
    STRAIGHT,
    VJEPA,
    train,
)
from tests.core.interchange.small import FAMILIES, small_weights

RESIZED = {"sampler": "views", "resolutions": ["24x40"]}
FORMS = {
    "mae, host masks": {**MAE, "norm_pix_loss": True},
    "mae, device masks, fewer decoded": {**MAE, "device_masks": True, "decode_ratio": 0.5, "gelu_type": "tanh"},
    "mae, gather, resized": {**MAE, "masking": "gather", **RESIZED},
    "ijepa, resized": {**IJEPA, "nenc": 2, **RESIZED},
    "vjepa, tables, resized": {**VJEPA, **RESIZED},
    "vjepa, rotary": {**VJEPA, "rotary": True},
    "distillation, resized": {**DISTILL, **RESIZED},
    "distillation, stored": {**DISTILL, "teacher_crops": 2},
    "contrast, resized": {**CONTRAST, **RESIZED},
    "contrast, grey, three views, two sets": {**CONTRAST, "in_chans": 1, "views_per_sample": 3, "batch_size": 4},
    "classifier, pairs": CLASSIFIER,
    "classifier, balanced": {**CLASSIFIER, "balance": True},
    "classifier, odd batch, resized": {**CLASSIFIER, "batch_size": 3, "pool": "cls", **RESIZED},
    "classifier, levels": {**CLASSIFIER, "pool": "levels"},
    "segmenter, resized": {**SEGMENTER, **RESIZED},
    "classifier, video": {**CLASSIFIER, "frames": [4], "rotary": True, "mixup": 0, "cutmix": 0, "drop_path": 0},
}


def compile_only(job):
    layout = {**LOOPED, "batch_size": 2} if "decoder_depth" in job else STRAIGHT
    return train(None, {**job, **layout}, generated_length=40, precision="float16", compile_only=True)


@pytest.mark.parametrize("form", FORMS)
def test_the_form_passes_the_audit(machine, form):
    job = FORMS[form]
    compile_only(job)
    assert len(machine.compiled) == (2 if job["task"] == "finetune" else 1)
    for graph in machine.compiled:
        assert ("gelu" if job.get("gelu_type") == "tanh" else "erf") in graph.trace.operators
        assert ("index_select" in graph.trace.operators) == (job.get("masking") == "gather")
        assert graph.trace.ipu_of.keys() == graph.model.state_dict().keys(), "a weight is never used"
        assert graph.trace.output.dtype == torch.float32


@pytest.mark.parametrize(
    ("family", "job", "flag"),
    [
        *((family, CLASSIFIER, "finetune") for family in FAMILIES),
        *((family, CONTRAST, "init_from") for family in ("dinov3", "clip")),
        *((family, DISTILL, "teacher") for family in ("dinov3", "clip")),
        ("dinov3", {**MAE, "method": "mae"}, "init_from"),
    ],
)
def test_other_encoders_pass_the_audit(machine, family, job, flag, tmp_path):
    start = small_weights(**FAMILIES[family], width=16, heads=1)
    write_model_file(tmp_path / "start.safetensors", start)
    compile_only({**job, flag: tmp_path / "start.safetensors", "num_heads": 1, **RESIZED})
    assert machine.compiled
    for graph in machine.compiled:
        assert ("sigmoid" in graph.trace.operators) == (family == "clip")
        assert graph.trace.ipu_of.keys() == graph.model.state_dict().keys(), "a weight is never used"


@pytest.mark.parametrize(("target", "memory"), [("class", 0), ("class", 5), ("anomaly", 5), ("mask", 0)])
def test_predictions_and_heat_maps_pass_the_audit(machine, target, memory, tmp_path):
    spec = small_weights(width=16, heads=1).spec.with_head(["0", "1"], "levels", target).replace(patch_memory=memory)
    method, rows = task_of(spec).method(spec).eval(), np.arange(4)
    summaries = method.predict_with_summary({"pixels": 255 * torch.rand(4, 3, *spec.encoder.input_size)})[1].detach()
    tensors = {**method.stored(), **Familiar.of(summaries, [1], rows, [rows], rows).tensors()}
    write_model_file(tmp_path / "model.safetensors", Weights(spec, tensors))
    heat = {} if target == "mask" else {"heat_maps": tmp_path / "heat"}
    settings = {"device": "ipu", "precision": "float16", "pipeline": [1, spec.encoder.depth - 1], "num_workers": 0}
    images = np.random.default_rng(0).integers(0, 255, (2, 16, 16, 3), np.uint8)
    assert "unfamiliar" in maskwork.predict(tmp_path / "model.safetensors", list(images), **heat, **settings)
    assert ["topk" in graph.trace.operators for graph in machine.compiled] == [bool(memory), *[False] * len(heat)]


def test_the_decoder_loops_back_and_the_teacher_stays_with_its_student(machine):
    compile_only(IJEPA)
    trace = machine.compiled[0].trace
    assert [ipu for _, ipu in trace.stages] == [0, 1, 0, 1]
    for stack in ("encoder", "teacher", "decoder"):
        assert [trace.ipu_of[f"method.{stack}.blocks.{i}.attn.qkv.weight"] for i in (0, 1)] == [0, 1]


def test_a_float32_mask_product_is_refused(machine, monkeypatch):
    monkeypatch.setattr(SelectByMatmul, "__init__", lambda self, dtype: setattr(self, "dtype", torch.float32))
    with pytest.raises(RunFailed, match="float32 product"):
        compile_only(MAE)


def test_a_weight_on_two_ipus_is_refused(machine, monkeypatch):
    predict = MaskedAutoencoder._predict

    def with_the_mask_token(self, batch, carried):
        return predict(self, batch, {"x": carried["x"] + self.decoder.mask_token})

    monkeypatch.setattr(MaskedAutoencoder, "_predict", with_the_mask_token)
    with pytest.raises(RunFailed, match=r"mask_token is shared between IPUs 0 and 1"):
        compile_only(MAE)


def test_a_tensor_that_skips_a_stage_is_refused(poptorch, monkeypatch):
    monkeypatch.setattr(poptorch, "nop", lambda tensor: tensor)
    with pytest.raises(RunFailed, match="skips the stage"):
        compile_only(IJEPA)


def test_an_input_for_two_stages_is_refused(poptorch):
    def two_stages(x):
        poptorch.Block.start("first", 0)
        doubled = x * 2
        poptorch.Block.start("second", 1)
        return doubled + x

    with pytest.raises(audit.Refused, match="used in 2 stages"):
        audit.Trace(Lambda(two_stages), {"x": torch.ones(2, 2)}).run()


def test_each_stage_is_sent_only_what_it_computes_with(machine):
    compile_only(MAE)
    first, decoder, last = ["keep_mat_0", "pixels_0"], ["keep_mat_2", "restore_mat_2"], ["pixels_3", "restore_mat_3"]
    assert list(machine.compiled[0].inputs) == [*first, *decoder, *last]


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.lerp(x, 0.5), "lerp is not an operator"),
        (lambda x: F.huber_loss(x, x), "huber_loss is not an operator"),
        (lambda x: x[x > 0], "depend on values"),
        (lambda x: x.nonzero(), "depend on values"),
        (lambda x: x[: int(x.sum())], "depend on values"),
        (lambda x: x.cpu(), "depend on values"),
        (F.gelu, "tanh approximation"),
        (lambda x: x.clamp(max=1.0), "without a lower bound"),
        (lambda x: x.clamp_max(1.0), "without a lower bound"),
        (lambda x: x + torch.ones(2), "host tensor"),
        (lambda x: x + torch.ones(2, 2).t().to(x.device), "must be contiguous"),
        (lambda x: x[:0] + 1, "empty tensor"),
        (lambda x: x.byte() + 1, "bytes"),
        (lambda x: torch.ones(2, device=x.device), "used in 0 stages"),
    ],
)
def test_each_check_can_fail(function, reason):
    with pytest.raises(audit.Refused, match=reason):
        audit.Trace(Lambda(function), {"x": torch.ones(2, 2)}).run()


def test_a_built_in_loss_that_feeds_no_other_is_a_second_loss(poptorch):
    def two_losses(x):
        x = x.detach().requires_grad_()
        return F.mse_loss(x, x * 2), poptorch.identity_loss(F.mse_loss(x, x * 3) * 2, "none")

    assert len(audit.Trace(Lambda(two_losses), {"x": torch.ones(2, 2)}).run().losses) == 2
