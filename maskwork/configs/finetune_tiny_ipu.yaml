# A check of fine-tuning and validation on the IPU Model, which needs the Poplar SDK: two IPUs, half precision, mixup,
# cutmix and drop path. Give --finetune the folder of a mae_tiny_ipu run, or leave it out to start from scratch.
# Expect the loss of the same recipe with --device cpu --precision float32, to a few percent, and no useful accuracy
# from so few steps. It has not been run on the IPU Model, and nothing here is published elsewhere.
task: finetune
model: vit_mini_patch8
depth: 4
input_size: 32

device: ipu_model
precision: float16
pipeline: [2, 2]
batch_size: 4
gradient_accumulation_count: 4  # two stages need at least three

generated_data: true
generated_length: 64
epochs: 5
warmup_epochs: 1
blr: 1.6e-2
layer_decay: 0.85
drop_path: 0.1
mixup: 0.8
cutmix: 1.0
aa: none
print_freq: 4
