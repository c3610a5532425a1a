# A very small student of DINOv2, in minutes on a laptop. It gains from what the teacher learned in its own pre-training.
task: pretrain
method: distill
teacher: facebook/dinov2-small
teacher_crops: 6
model: vit_mini_patch14
input_size: 112
mask_ratio: 0.5
optimizer: muon
precision: float32
global_batch_size: 32
epochs: 50
warmup_epochs: 3
lr: 4.0e-3
generated_length: 256
print_freq: 20
