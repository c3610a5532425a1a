# Adapts the encoder in --init_from to your own images, in minutes on a laptop. Unless you give them, the input has about
# 36 patches, and a GPU or IPUs get a larger input, batch and length. docs/results.md has its accuracy and time.
task: pretrain
method: contrast
mask_ratio: 0.66
block_lr_decay: 0.9
projector_lr_scale: 30
eval_view: whole
crop_scale: [0.6, 1.0]
global_batch_size: 32
max_steps: 120
epochs: 10
warmup_epochs: 1
lr: 3.0e-5
print_freq: 5
generated_length: 256
