# I-JEPA with ViT-H/14 on ImageNet-1k, with the published schedule. It takes a cluster, and was not trained here.
task: pretrain
method: ijepa
model: vit_huge_patch14
input_size: 224
decoder_embed_dim: 384
decoder_depth: 12
crop_scale: [0.3, 1.0]
hflip: 0.0
global_batch_size: 2048
batch_size: 32
epochs: 300
warmup_epochs: 40
start_lr: 2.0e-4
lr: 1.0e-3
min_lr: 1.0e-6
betas: [0.9, 0.999]
weight_decay: 0.04
final_weight_decay: 0.4
ema: [0.996, 1.0]
