task: finetune
model: vit_mini_patch8
precision: float32
global_batch_size: 64
epochs: 30
warmup_epochs: 3
blr: 6.0e-3
layer_decay: 0.85
drop_path: 0.0
crop_scale: [0.35, 1.0]
aa: none
reprob: 0.0
generated_length: 384
print_freq: 20
