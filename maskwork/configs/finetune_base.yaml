# Fine-tuning ViT-B/16, as in the MAE paper. With --finetune, the encoder's sizes come from those weights.
# Published: 83.7% top-1 on ImageNet-1k from the released MAE weights; not measured here.
task: finetune
model: vit_base_patch16
input_size: 224
global_batch_size: 1024
batch_size: 32
epochs: 100
warmup_epochs: 5
blr: 5.0e-4
layer_decay: 0.65
weight_decay: 0.05
drop_path: 0.1
eval_view: centre
crop_scale: [0.08, 1.0]
crop_ratio: [0.75, 1.3333333333333333]
hflip: 0.5
shrink: 0.0
aa: rand-m9-mstd0.5-inc1
reprob: 0.25
mixup: 0.8
cutmix: 1.0
smoothing: 0.1
