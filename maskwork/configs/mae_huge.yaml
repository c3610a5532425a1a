# MAE with ViT-H/14, as in the paper. Published: 86.9% top-1 on ImageNet-1k after fine-tuning; not measured here.
# Fine-tune with finetune_base and --epochs 50 --blr 1e-3 --layer_decay 0.75 --drop_path 0.3.
extends: mae_base
model: mae_vit_huge_patch14
batch_size: 32
