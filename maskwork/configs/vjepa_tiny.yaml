# A very small V-JEPA for 32 px clips, in minutes on a laptop. Try it with --generated_data.
# Measured here: it lifts the linear probe on generated motion by over 10 points (docs/results.md).
task: pretrain
method: vjepa
model: vit_mini_patch8
input_size: 32
frames: 8
frame_stride: 4
tubelet_size: 2
decoder_embed_dim: 48
decoder_depth: 2
decoder_num_heads: 2
init: xavier
cfgs_mask:
  - {num_blocks: 3, spatial_scale: [0.2, 0.2], aspect_ratio: [0.75, 1.5]}
  - {num_blocks: 1, spatial_scale: [0.55, 0.55], aspect_ratio: [0.75, 1.5]}
crop_scale: [0.8, 1.0]
precision: float32
global_batch_size: 16
epochs: 100
max_steps: 800
warmup_epochs: 10
start_lr: 2.0e-4
lr: 1.0e-3
min_lr: 1.0e-6
betas: [0.9, 0.999]
weight_decay: 0.04
ema: [0.99, 1.0]
generated_length: 20000
print_freq: 20
