# Fine-tuning a pre-trained encoder on few labels, from a head that was fitted to its frozen features. The learning rate is
# low and augmentation is light, so that what the encoder knows is kept. docs/results.md has its accuracy and time.
task: finetune
fit_head: true
global_batch_size: 16
epochs: 8
warmup_epochs: 1
blr: 3.2e-4
min_lr: 0.0
layer_decay: 0.8
drop_path: 0.0
shrink: 0.15
aa: none
reprob: 0.0
smoothing: 0.0
generated_length: 512
