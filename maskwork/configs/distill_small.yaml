# ViT-S/14 as a slice of DINOv2's ViT-B, for a GPU and tens of thousands of images or more. The teacher runs at each
# step. It has been checked for a few steps, and not tuned or trained to its end.
task: pretrain
method: distill
teacher: facebook/dinov2-base
slice_teacher: true
model: vit_small_patch14
input_size: 224
mask_ratio: 0.5
optimizer: muon
global_batch_size: 256
batch_size: 64
epochs: 100
warmup_epochs: 5
blr: 2.0e-3
clip_grad: 3.0
