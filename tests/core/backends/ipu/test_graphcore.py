"""A configs.yml as Graphcore's application has it: the same keys, in the same spellings."""

import pytest

from maskwork.cli import main
from maskwork.errors import Problems
from maskwork.jobs.prepare.settings import load_config
from tests.core.backends.ipu.runs import losses

CONFIGS = """
# ------
vit_base_pod16:
  half: True
  rts: True
  batch_size: 1
  gradient_accumulation_count: 7
  replica: 2
  epochs: 1
  device: ipu
  num_workers: 0
  output: first_run
  log: pod
  warmup_epochs: 0
  saveckp_freq: 4
  print_freq: 15
  async_type: async
  rebatched_worker_size: 1032
  norm_pix_loss: True
  resume: False
  model: mae_vit_base_patch16
  checkpoint: checkpoint.pth
  input_size: 32
  mask_ratio: 0.5
  embed_dim: 24
  pipeline: [1, 1, 1, 1]
  gelu_type: tanh
  blr: 1.5e-4
  weight_decay: 0.05
  loss_scale: 8388608.
  optimizer_step: 10
  use_als: False

ours_finetune:
  half: True
  batch_size: 2
  gradient_accumulation_count: 3
  replica: 2
  epochs: 1
  device: ipu
  num_workers: 0
  output: second_run
  log: finetune
  async_type: rebatch
  rebatched_worker_size: 256
  ipus: 2
  eval: False
  resume: False
  model: vit_base_patch16
  input_size: 32
  pipeline: [1, 1]
  blr: 5e-4
  layer_decay: 0.65
  drop_path: 0.1
  reprob: 0.25
  mixup: 0.8
  cutmix: 1.0
  loss_scale: 1024
"""


def test_entries_run_by_name_and_as_file_and_name(machine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "configs.yml").write_text(CONFIGS)
    data = "--generated_data --generated_length 14"
    small = "--depth 2 --decoder_depth 2 --decoder_embed_dim 16 --decoder_num_heads 2"
    assert main(f"pretrain --config vit_base_pod16 {data} {small}".split()) == 0
    assert (
        main(f"finetune --config configs.yml:ours_finetune {data} --finetune first_run --warmup_epochs 0".split()) == 0
    )
    assert len(losses(tmp_path / "first_run")) == len(losses(tmp_path / "second_run")) == 1
    pretraining = machine.compiled[0]
    assert pretraining.inputs["keep_mat_0"][0] == (14, 4, 2), "the masks follow input_size and mask_ratio"
    assert pretraining.optimizer.loss_scaling == 2**23
    assert machine.calls[0][1] == pytest.approx(1.5e-4 * 14 / 256)


@pytest.mark.parametrize(
    ("recipe", "total"), [("vit_base_pod16", 4128), ("vit_base_pod64", 4128), ("vit_base_finetune", 8192)]
)
def test_the_recipes_have_graphcores_global_batch(recipe, total):
    problems = Problems()
    config = load_config(None, recipe, {}, problems)
    problems.raise_any()
    assert config.batch_size * config.gradient_accumulation_count * config.replica == total
