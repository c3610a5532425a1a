import copy
import math

import pytest
import torch

from maskwork.core.backends.base import Steps
from maskwork.core.backends.pytorch import capabilities, tuning
from maskwork.core.optim.parameter_groups import parameter_groups
from maskwork.core.optim.schedule import Rates
from maskwork.jobs.prepare.prepare_job import load_job
from tests import runs


def recipe(name, **changes):
    return load_job(None, name, {"generated_data": True, "generated_length": 8192, "device": "cpu", **changes}).schedule


def test_maes_rate():
    config, peak = recipe("mae_base"), 1.5e-4 * 4096 / 256
    found = [config.at(epoch / 800).lr for epoch in (0, 10, 40, 420, 800)]
    assert found == pytest.approx([0, peak / 4, peak, peak / 2, 0])


def test_max_steps_keeps_the_warm_ups_share():
    assert recipe("mae_base", max_steps=100).at(0.05).lr == pytest.approx(2.4e-3)


def test_jepas_schedules():
    config = recipe("ijepa_huge")
    assert config.at(0)[:3] == pytest.approx((2e-4, 0.04, 0.996))
    assert config.at(0.5)[1:3] == pytest.approx((0.22, 0.998))
    assert config.at(1)[:3] == pytest.approx((1e-6, 0.4, 1))
    stretched = recipe("vjepa_large")
    assert stretched.at(1).weight_decay == pytest.approx(0.4 - 0.18 * (1 + math.cos(0.8 * math.pi)))
    assert stretched.at(1).momentum == pytest.approx(0.9996)
    assert [stretched.at(at).clip_grad for at in (0.1, 0.2)] == [None, 10]


def test_layer_decay_and_weight_decay():
    job = runs.job("classifier", layer_decay=0.5)
    method = job.build_method()
    of = {p: (g["lr_scale"], g["decays"]) for g in parameter_groups(method, job.schedule) for p in g["params"]}
    expected = {
        "encoder.pos_embed": (0.125, False),
        "encoder.cls_token": (0.125, False),
        "encoder.patch_embed.proj.weight": (0.125, True),
        "encoder.blocks.0.attn.qkv.weight": (0.25, True),
        "encoder.blocks.1.mlp.fc1.bias": (0.5, False),
        "encoder.norm.weight": (1, False),
        "head.weight": (1, True),
    }
    assert {name: of[method.get_parameter(name)] for name in expected} == expected


def test_steps_equal_plain_adamw_with_clipping_and_a_moving_average():
    job, rates = runs.job("ijepa", batch_size=4), Rates(lr=1e-2, weight_decay=0.3, momentum=0.7, clip_grad=0.01)
    backend = job.open_backend()
    plain = copy.deepcopy(backend.method)
    trained = [p for p in plain.parameters() if p.requires_grad]
    groups = [{"params": [p for p in trained if (p.ndim > 1) == on], "weight_decay": 0.3 * on} for on in (True, False)]
    adamw = torch.optim.AdamW(groups, lr=1e-2, betas=job.schedule.betas, foreach=False)
    backend.begin(job.feed, Steps(0, 3))
    for step in range(3):
        loss = plain(job.feed.collate([ticket for micro in job.feed.tickets([step]) for ticket in micro]))
        assert backend.step(rates).item() == pytest.approx(loss.item(), abs=1e-5)
        adamw.zero_grad()
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(trained, 0.01) > 0.01
        adamw.step()
        for teacher, student in zip(plain.teacher.parameters(), plain.encoder.parameters()):
            teacher.data = 0.7 * teacher + 0.3 * student.detach()
    torch.testing.assert_close(backend.weights(), dict(plain.state_dict()), rtol=0, atol=2e-4)


@pytest.mark.skipif(not capabilities.HAS_HALF_ON_CPU, reason="this torch has no half precision on the CPU")
def test_an_overflow_lowers_the_loss_scale_and_is_no_fault(tmp_path):
    summary = runs.train("mae", tmp_path, precision="float16", loss_scale=2**24, max_steps=12, lr=0.01)
    assert summary["skipped_steps"] == [] and summary["final_loss"] < 0.95 * summary["first_loss"]
    state = runs.safetensors.torch.load_file(tmp_path / "checkpoints/step-00000012.safetensors")
    assert state["state/loss_scale"] == 2 ** (24 - 12 + state["state/adamw/encoder.cls_token/step"]) < 2**24


@pytest.mark.slow
@pytest.mark.skipif(not capabilities.HAS_COMPILE, reason="this torch is too old to compile")
@pytest.mark.parametrize("recomputed", [False, True], ids=["with the backward pass", "under autograd"])
def test_one_graph_a_shape_gives_the_same_losses(recomputed, plain_run, tmp_path, monkeypatch):
    graphs, compile_for_real = [], torch.compile

    def counting(graph, inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(
        torch, "compile", lambda function, options, **rest: compile_for_real(function, backend=counting, **rest)
    )
    runs.train("fast", tmp_path, compile=True, activation_checkpointing=recomputed, batch_size=4)
    assert runs.losses(tmp_path) == pytest.approx(runs.losses(plain_run("fast")), abs=1e-5)
    assert len(graphs) == len(runs.job("fast").feed.shapes)
    assert not any("numpy" in graph.code or "maskwork.constant" not in graph.code for graph in graphs)


@pytest.mark.slow
@pytest.mark.skipif(not capabilities.HAS_COMPILE, reason="this torch is too old to compile")
def test_the_real_compiler_gives_the_same_losses(tmp_path):
    from torch._dynamo.utils import counters

    counters.clear()
    small = {"depth": 1, "decoder_depth": 1, "batch_size": 4}
    runs.train("mae", tmp_path / "compiled", compile=True, **small)
    assert counters["inductor"], "nothing reached the compiler"
    runs.train("mae", tmp_path / "plain", **small)
    assert runs.losses(tmp_path / "compiled") == pytest.approx(runs.losses(tmp_path / "plain"), abs=1e-4)


@pytest.mark.skipif(not capabilities.HAS_HALF_ON_CPU, reason="this torch has no half precision on the CPU")
def test_weights_are_cast_once_a_step_and_give_autocasts_gradients():
    job = runs.job("mae", precision="bfloat16", batch_size=2)
    backend = job.open_backend()
    plain, batches = copy.deepcopy(backend.method), [job.feed.collate(micro) for micro in job.feed.tickets([0])]
    for batch in batches:
        with torch.autocast("cpu", torch.bfloat16):
            loss = plain(batch)
        (loss / 4).backward()
    with torch.profiler.profile(record_shapes=True) as profile:
        backend._runner.backward(iter(batches), 4, torch.ones(()))
    for ours, theirs in zip(backend.method.parameters(), plain.parameters()):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=0, atol=0)
    head = list(plain.decoder.pred.weight.shape)
    casts = [event for event in profile.events() if event.name == "aten::_to_copy" and event.input_shapes[0] == head]
    assert len(casts) == 1 + 4  # and back once for each gradient, which is summed in float32


@pytest.mark.parametrize(
    ("device", "precision", "instructions", "keys", "form"),
    [
        ("cpu", "float32", {"avx512_bf16"}, 10, "matmul"),
        ("cpu", "float32", {"avx512_bf16"}, 197, "fused"),
        ("cpu", "bfloat16", {"avx512_bf16"}, 197, "matmul"),
        ("cpu", "bfloat16", {"avx512_bf16", "amx_bf16"}, 197, "fused"),
        ("cuda", "bfloat16", {"avx512_bf16"}, 10, "fused"),
    ],
)
def test_attentions_form_follows_the_hardware_and_the_length(device, precision, instructions, keys, form, monkeypatch):
    monkeypatch.setattr(tuning, "bfloat16_instructions", lambda: instructions)
    for name in ("matmul", "fused"):
        monkeypatch.setattr(tuning, f"{name}_attention", lambda *_, name=name: name)
    job, x = runs.job("mae"), torch.empty(1, 1, keys, 8)
    tuning.tune(method := job.build_method(), job.execution._replace(device=device, precision=precision))
    assert method.encoder.blocks[0].attn.attend(x, x, x, None) == form
