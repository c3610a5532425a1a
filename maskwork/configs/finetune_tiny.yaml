# Fine-tuning a very small ViT on a few thousand images, in minutes on a laptop. With --finetune, the encoder and its
# input size come from those weights. Augmentation is light, since a run this short cannot absorb finetune_base's.
# docs/results.md has its accuracy and time.
task: finetune
model: vit_mini_patch8
precision: float32
optimizer: muon
global_batch_size: 32
epochs: 18
warmup_epochs: 1
blr: 3.2e-2
layer_decay: 0.85
drop_path: 0.1
aa: none
reprob: 0.0
mixup: 0.2
mixup_prob: 0.5
generated_length: 512
print_freq: 20
