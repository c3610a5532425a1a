"""The command lines of Graphcore's README and benchmarks.yml, and the patterns that read their logs.

Each has the flags that it has there. Those that are added only make the model and the batch small.
"""

import functools
import json
import re
import sys
from unittest import mock

import pytest
import torch
import yaml

import maskwork
from maskwork.cli.graphcore import main
from maskwork.config.loading.layers import RECIPES
from maskwork.config.loading.yaml_file import read_yaml
from maskwork.core.run.checkpoints import list_checkpoints
from maskwork.core.weights.model_file import write_model_file
from maskwork.jobs.fit.patches import mask_head
from maskwork.jobs.models import open_model
from maskwork.jobs.prepare.prepare_job import load_job
from tests import runs
from tests.core.interchange.small import small_weights
from tests.core.interchange.test_raw_checkpoints import research_names
from tests.tasks.masks import shapes

pytestmark = pytest.mark.slow
PATTERNS = {"throughput": r"throughput:?[ \t]*(\d+)", "loss": r"loss:?[ \t]*([e\d\.\-\+]+)"}
NARROW = "--embed_dim 24 --num_heads 2 --input_size 32 --decoder_embed_dim 16 --decoder_num_heads 2"
FEW = "--batch_size 1 --gradient_accumulation_count 15 --num_workers 0"
TRACKED = "--wandb --wandb_run_name named"
DEEP = {"width": 104, "depth": 12, "heads": 2, "patch_size": 16, "input_size": (32, 32)}  # too large to be tiny


def figures(log):
    """As Graphcore's benchmarks read them: the first of each is skipped."""
    return {name: [float(text) for text in re.findall(pattern, log)[1:]] for name, pattern in PATTERNS.items()}


@pytest.fixture(scope="module")
def imagenet(tmp_path_factory):
    return runs.make_classes(tmp_path_factory.mktemp("imagenet"), ("n01443537", "n01440764"), train=120)


@pytest.fixture
def wandb(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "wandb", mock.MagicMock(__spec__=mock.Mock()))
    return sys.modules["wandb"]


def save_as_graphcore(path, weights):
    path.parent.mkdir(exist_ok=True)
    tensors = {name: tensor.half() for name, tensor in research_names(weights).items()}
    torch.save({"model": tensors, "optimizer": {"ipu_state": {}, "ipu_param": {}}, "epoch": 9}, path)
    path.with_name(f"{path.name}.json").write_text(json.dumps({"heads": 2, "decoder_heads": 2}))


def test_the_benchmarks_run_in_order_in_one_folder(machine, wandb, imagenet, tmp_path, capsys, script):
    import popdist

    def entry(name, output):
        settings = read_yaml(RECIPES / "vit_base_pod16.yaml") if name == "vit_base_pod64" else {}
        settings.update(read_yaml(RECIPES / f"{name}.yaml"), output=output, log=name, resume=False)
        return {key: value for key, value in settings.items() if key not in ("task", "extends")}

    outputs = {"vit_base_pod16": "pod16", "vit_base_pod64": "pod64", "vit_base_finetune": "finetuned"}
    (tmp_path / "configs.yml").write_text(yaml.safe_dump({name: entry(name, to) for name, to in outputs.items()}))
    short = "--max_steps 2 --sharded --gradient_accumulation_count 1 --async_type normal"
    for flags, instances in [
        ("--config vit_base_pod16 --epochs 1 --warmup_epochs 0", 0),
        (f"--config vit_base_pod64 --epochs 3 {short}", 4),
        (f"--config vit_base_pod64 {short}", 4),
    ]:
        run = functools.partial(main, "pretrain", f"{NARROW} {FEW} {flags} --data_path {imagenet} {TRACKED}".split())
        assert not any(popdist.poprun(run, instances, replicas=16, ipus_per_replica=4) if instances else [run()])
        found = figures(capsys.readouterr().out)
        assert len(found["throughput"]) == len(found["loss"]) == 1 and 0.5 < found["loss"][0] < 3
    assert wandb.init.call_count == 3 and {ipu for _, ipu in machine.compiled[0].trace.stages} == {0, 1, 2, 3}
    for folder, epochs in [("pod64/earlier-1", 3), ("pod64", 1600)]:
        assert int(read_yaml(tmp_path / folder / "config.yaml")["epochs"]) == epochs
        assert len(runs.losses(tmp_path / folder)) == 2 and (tmp_path / folder / "vit_base_pod64").exists()
        assert open_model(tmp_path / folder).spec.method == "mae" and list_checkpoints(tmp_path / folder)

    data = f"--data_path {imagenet} {TRACKED} --num_workers 0"
    line = f"--config vit_base_finetune --finetune pod64/checkpoint.pth {data} {FEW} {short} --input_size 32"
    assert script("finetune", *line.split())[0] == 0
    assert script("finetune", *f"--eval --resume finetuned/checkpoint.pth --batch_size 16 {data}".split())[0] == 0
    for more in ("--output finetuned", "--finetune finetuned"):
        assert "already holds a run" in script("finetune", *f"{line} {more}".split())[2]


@pytest.mark.parametrize("flags", ["", TRACKED])
def test_finetuning_gets_graphcores_recipe(machine, wandb, imagenet, tmp_path, script, flags):
    save_as_graphcore(tmp_path / "pod64/checkpoint.pth", small_weights("mae", **DEEP))
    line = f"--finetune pod64/checkpoint.pth --data_path {imagenet} {flags} {FEW} --input_size 32 --max_steps 2"
    status, shown, notices = script("finetune", *line.split())
    assert status == 0 and "the recipe vit_base_finetune" in notices and figures(shown)["loss"]
    (stored,) = tmp_path.glob("runs/vit_base_finetune*/config.yaml")
    assert {"layer_decay: 0.65", "replica: 4", "device: ipu"} <= set(stored.read_text().splitlines())


@pytest.mark.parametrize(("target", "recipe"), [("class", "finetune_fitted"), ("mask", "finetune_masks")])
def test_few_labels_get_a_fitted_head_over_four_ipus(machine, tmp_path, cli, monkeypatch, target, recipe):
    monkeypatch.setattr(mask_head, "_FEWEST_STEPS", 10)
    write_model_file(tmp_path / "own.safetensors", small_weights("encoder", **DEEP))
    released = maskwork.export(tmp_path / "own.safetensors", "timm", tmp_path / "released")["output"]
    data = tmp_path / "data"
    data = shapes.folders(data, 8) if target == "mask" else runs.make_classes(data, train=45, validation=None)
    line = f"--finetune {released} --data_path {data} --target {target} --max_steps 1 --num_workers 0"
    status, _, notices = cli("finetune", *line.split())
    assert status == 0 and f"the recipe {recipe}" in notices
    assert {ipu for _, ipu in machine.compiled[1].trace.stages} == {0, 1, 2, 3}


def test_off_the_ipu_large_weights_get_the_papers_recipe_and_tiny_ones_the_laptops(imagenet, tmp_path, plain_run):
    write_model_file(tmp_path / "large.safetensors", small_weights("mae", **DEEP))
    given = {"data_path": imagenet, "device": "cpu"}
    large = load_job("finetune", None, {**given, "finetune": tmp_path / "large.safetensors"}).stored_settings()
    assert (large["layer_decay"], large["input_size"], large["global_batch_size"]) == (0.65, [32, 32], 32)
    given["finetune"] = plain_run("mae")
    assert (
        load_job("finetune", None, given).stored_settings()
        == load_job("finetune", "finetune_tiny", given).stored_settings()
    )


@pytest.mark.parametrize("flags", ["", TRACKED])
def test_validation_takes_the_classes_in_sorted_order(machine, wandb, imagenet, tmp_path, script, flags):
    weights = small_weights("classifier", **DEEP)
    weights.tensors.update({"head.weight": torch.zeros(2, 104), "head.bias": torch.tensor([1.0, 0.0])})
    save_as_graphcore(tmp_path / "finetuned/checkpoint.pth", weights)
    line = f"--eval --resume finetuned/checkpoint.pth --batch_size 16 --data_path {imagenet} {flags} --num_workers 0"
    status, shown, notices = script("finetune", *line.split())
    assert status == 0 and "the data's order" in notices and machine.compiled
    assert "45.5" in shown or "45.45" in shown, "always the first class, which has 5 of the 11"
    assert figures(shown)["loss"] == [pytest.approx(0.3133 + 6 / 11, abs=2e-3)] and figures(shown)["throughput"]
    runs.make_pictures(tmp_path / "three/validation/a", 1)
    status, _, error = script("finetune", *line.replace(str(imagenet), "three").split())
    assert status == 2 and "2" in error.splitlines()[-1]


@pytest.mark.parametrize("device", ["ipu_model", "cpu"])
@pytest.mark.parametrize(("command", "recipe"), [("pretrain", "mae_tiny_ipu"), ("finetune", "finetune_tiny_ipu")])
def test_the_patterns_find_the_logged_figures(machine, tmp_path, script, command, recipe, device):
    small = f"--embed_dim 24 --max_steps 3 --print_freq 1 --num_workers 0 --log plain --device {device}"
    small += " --precision float32" if device == "cpu" else ""  # torch 2.0 has no float16 there
    shown = script(command, "--config", recipe, "--output", tmp_path, *small.split())[1]
    records = runs.records(tmp_path)[1:]
    for log in (shown, (tmp_path / "plain").read_text()):
        assert figures(log)["loss"] == pytest.approx([record["loss"] for record in records], abs=1e-4)
        assert figures(log)["throughput"] == pytest.approx([record["samples_per_s"] for record in records], abs=1)


def test_a_runs_folder_stands_for_its_checkpoint_pth(plain_run, script):
    line = ["finetune", "--eval", "--generated_data", "--json", "--device", "cpu", "--resume"]
    by_file, by_folder = (script(*line, plain_run("classifier") / name) for name in ("checkpoint.pth", "."))
    assert by_file[0] == 0 and json.loads(by_file[1]) == json.loads(by_folder[1])
