# A student of DINOv2 from random weights, with a sixth of distill_slim's size and a lower accuracy.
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
