import pytest
import torch

from maskwork.core.backends.pytorch import capabilities
from maskwork.core.backends.pytorch.muon import Muon, orthogonalise
from tests import runs

SHAPES = [(12, 4), (12, 4), (4, 9)]


def matrices(seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for shape in SHAPES]


def muon_of(parameters):
    groups = [{"params": parameters, "lr": 0.1, "weight_decay": 0.5}]
    return Muon(groups, {parameter: str(n) for n, parameter in enumerate(parameters)}, torch.float32)


def test_the_singular_vectors_stay_and_the_values_come_near_one():
    for matrix in matrices(0):
        left, _, right = torch.linalg.svd(matrix, full_matrices=False)
        values = left.T @ orthogonalise(matrix[None])[0] @ right.T
        torch.testing.assert_close(values, values.diag().clamp(0.65, 1.25).diag(), atol=1e-4, rtol=0)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
def test_the_steps_are_torchs_to_its_bfloat16():
    ours, theirs = matrices(0), matrices(0)
    muon, reference = muon_of(ours), torch.optim.Muon(theirs, 0.1, 0.5, adjust_lr_fn="match_rms_adamw")
    for seed in range(1, 5):
        for own, other, gradient in zip(ours, theirs, matrices(seed)):
            own.grad, other.grad = 8 * gradient, gradient
        muon.step(torch.tensor(8.0), torch.tensor(True))
        reference.step()
    torch.testing.assert_close(ours, theirs, atol=4e-3, rtol=0)


def test_a_non_finite_step_changes_nothing():
    muon = muon_of(parameters := matrices(0))
    for scale, finite in ((1, True), (torch.inf, False)):
        before = [tensor.clone() for tensor in (*parameters, *muon.state.values())]
        for parameter, gradient in zip(parameters, matrices(1)):
            parameter.grad = scale * gradient
        muon.step(torch.tensor(scale * 1.0), torch.tensor(finite))
        assert {torch.equal(*pair) for pair in zip(before, (*parameters, *muon.state.values()))} == {not finite}


@pytest.mark.parametrize("kind", ["ijepa", "classifier"])
def test_it_takes_the_blocks_matrices_and_nothing_else(kind, plain_run, tmp_path):
    runs.train(kind, tmp_path, optimizer="muon")
    state = runs.safetensors.torch.load_file(tmp_path / "checkpoints/step-00000006.safetensors")
    own = [name for name in state if name.startswith("state/muon/")]
    assert len(own) == (16 if kind == "ijepa" else 8) and all(state[name].any() for name in own)
    assert not any(name.startswith("state/adamw/") and "qkv.weight" in name for name in state)
    assert runs.losses(tmp_path)[-1] != runs.losses(plain_run(kind))[-1]


@pytest.mark.skipif(not capabilities.HAS_HALF_ON_CPU, reason="this torch has no half precision on the CPU")
def test_a_loss_scale_leaves_the_result(plain_run, tmp_path):
    runs.train("stored", tmp_path, precision="float16", loss_scale=1024)
    assert runs.losses(tmp_path) == pytest.approx(runs.losses(plain_run("stored")), abs=1e-3)
