# A very small I-JEPA for 28 px images, in minutes on a laptop.
# Measured here: it lifts the linear probe on Fashion-MNIST by over 5 points (docs/results.md).
task: pretrain
method: ijepa
model: vit_mini_patch4
input_size: 28
decoder_embed_dim: 48
decoder_depth: 1
decoder_num_heads: 2
init: xavier
min_keep: 4
crop_scale: [0.7, 1.0]
hflip: 0.0
precision: float32
global_batch_size: 32
epochs: 100
max_steps: 3000
warmup_epochs: 10
start_lr: 2.0e-4
lr: 1.0e-3
min_lr: 1.0e-6
betas: [0.9, 0.999]
weight_decay: 0.04
final_weight_decay: 0.4
ema: [0.98, 0.998]
generated_length: 4096
print_freq: 20
