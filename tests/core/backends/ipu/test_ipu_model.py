"""The tiny IPU recipes through the real compiler and simulator, against the CPU. Run them with `pytest -m ipu`."""

import importlib.util

import pytest

from maskwork import finetune, pretrain
from maskwork.commands.evaluate import evaluate
from tests.core.backends.ipu.runs import losses

pytestmark = [
    pytest.mark.ipu,
    pytest.mark.skipif(
        not importlib.util.find_spec("poptorch"), reason="the IPU Model needs the Poplar SDK's poptorch"
    ),
]

SHORT = {"max_steps": 6, "print_freq": 1, "num_workers": 0}


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 2e-3), ("float16", 5e-2)])
@pytest.mark.parametrize(("command", "recipe"), [(pretrain, "mae_tiny_ipu"), (finetune, "finetune_tiny_ipu")])
def test_the_ipu_model_gives_the_cpus_losses(tmp_path, command, recipe, precision, tolerance):
    summary = command(recipe, output=tmp_path / "ipu", precision=precision, **SHORT)
    command(recipe, output=tmp_path / "cpu", device="cpu", precision="float32", **SHORT)
    assert losses(tmp_path / "ipu") == pytest.approx(losses(tmp_path / "cpu"), rel=tolerance)
    if command is finetune:
        on_cpu = evaluate(tmp_path / "ipu", generated_data=True, device="cpu")
        assert summary["count"] == on_cpu["count"]
        assert summary["top1"] == pytest.approx(on_cpu["top1"], abs=0.1)


def test_the_ipu_model_resumes_with_its_optimiser_state(tmp_path):
    settings = {**SHORT, "output": tmp_path, "precision": "float32", "checkpoint_steps": 3}
    pretrain("mae_tiny_ipu", **settings)
    unbroken = losses(tmp_path)
    (tmp_path / "checkpoints/step-00000006.safetensors").unlink()
    pretrain("mae_tiny_ipu", **settings, resume=True)
    assert losses(tmp_path) == pytest.approx(unbroken, rel=1e-6)
