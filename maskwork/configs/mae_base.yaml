# MAE with ViT-B/16, as in the paper: ImageNet-1k for 800 epochs (the released weights had 1600).
# Published: 83.7% top-1 after fine-tuning. That was not measured here; a step was checked against transformers' ViTMAE.
task: pretrain
method: mae
model: mae_vit_base_patch16
input_size: 224
mask_ratio: 0.75
norm_pix_loss: true
global_batch_size: 4096
batch_size: 64
epochs: 800
warmup_epochs: 40
blr: 1.5e-4
weight_decay: 0.05
