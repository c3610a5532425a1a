# Fine-tuning a pre-trained encoder on few masks, from a head that was fitted to its frozen features. One mask has many
# labelled pixels, so the batch is small. docs/results.md has its accuracy and time.
task: finetune
target: mask
fit_head: true
global_batch_size: 2
epochs: 10
warmup_epochs: 1
blr: 5.12e-3
min_lr: 0.0
layer_decay: 0.8
drop_path: 0.0
generated_length: 64
