# Fine-tuning of ViT-B/16 on ImageNet-1k on 16 IPUs, with the settings of Graphcore's config of this name. Give
# --finetune the run of vit_base_pod16 or vit_base_pod64. Graphcore publishes 83.37% top-1 for its own application.
# Nothing was measured here: this recipe has not been run or compiled on an IPU.
task: finetune
model: vit_base_patch16
input_size: 224
gelu_type: tanh

epochs: 100
warmup_epochs: 5
blr: 5.0e-4
layer_decay: 0.65
weight_decay: 0.05
drop_path: 0.1
eval_view: centre
crop_scale: [0.08, 1.0]
crop_ratio: [0.75, 1.3333333333333333]
hflip: 0.5
shrink: 0.0
reprob: 0.25
mixup: 0.8
cutmix: 1.0

device: ipu
precision: float16
loss_scale: 1024
pipeline: [3, 3, 3, 3]
batch_size: 8
gradient_accumulation_count: 256
replica: 4
rts: true
memory_proportion: 0.12

num_workers: 64
async_type: rebatch
rebatched_worker_size: 256
saveckp_freq: 4
print_freq: 10
