# MAE pre-training of ViT-B/16 on ImageNet-1k on 16 IPUs, with the settings of Graphcore's config of this name.
# Graphcore publishes 83.37% top-1 for its own application after these 1600 epochs and vit_base_finetune, and no speed.
# Nothing was measured here: this recipe has not been run or compiled on an IPU.
task: pretrain
method: mae
model: mae_vit_base_patch16
input_size: 224
gelu_type: tanh
mask_ratio: 0.75
norm_pix_loss: true

epochs: 1600
warmup_epochs: 40
blr: 1.5e-4
weight_decay: 0.05

device: ipu
precision: float16
half_accumulation: true
loss_scale: 8388608
pipeline: [3, 3, 3, 3, 2, 2, 2, 2]
batch_size: 6
gradient_accumulation_count: 172
replica: 4
rts: true
memory_proportion: 0.15
popart_options:
  replicatedCollectivesSettings.prepareScheduleForMergingCollectives: true
  replicatedCollectivesSettings.mergeAllReduceCollectives: true

num_workers: 48
async_type: async
rebatched_worker_size: 129
saveckp_freq: 4
print_freq: 15
