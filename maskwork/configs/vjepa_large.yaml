# V-JEPA with ViT-L/16, with the published schedule of 300 rounds of 300 steps. It takes a cluster, and was not
# trained here. docs/methods.md lists the settings that turn it into V-JEPA 2.
task: pretrain
method: vjepa
model: vit_large_patch16
input_size: 224
frames: 16
frame_stride: 4
tubelet_size: 2
decoder_embed_dim: 384
decoder_depth: 12
crop_scale: [0.3, 1.0]
crop_ratio: [0.75, 1.35]
global_batch_size: 3072
batch_size: 24
epochs: 300
max_steps: 90000
warmup_epochs: 40
start_lr: 2.0e-4
lr: 6.25e-4
min_lr: 1.0e-6
schedule_stretch: 1.25
betas: [0.9, 0.999]
weight_decay: 0.04
final_weight_decay: 0.4
ema: [0.998, 1.0]
clip_grad: 10
clip_in_warmup: false
