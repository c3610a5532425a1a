# The default for --teacher: a slice of DINOv2-S with an eighth of its weights, distilled in minutes on a laptop.
task: pretrain
method: distill
teacher: facebook/dinov2-small
slice_teacher: true
teacher_crops: 2
model: vit_tiny_patch14
depth: 6
input_size: 112
mask_ratio: 0.5
optimizer: muon
global_batch_size: 32
epochs: 18
warmup_epochs: 1
lr: 2.0e-3
generated_length: 256
print_freq: 20
