# MAE with ViT-L/16, as in the paper. Published: 86.0% top-1 on ImageNet-1k after fine-tuning; not measured here.
# Fine-tune with finetune_base and --epochs 50 --blr 1e-3 --layer_decay 0.75 --drop_path 0.2.
extends: mae_base
model: mae_vit_large_patch16
