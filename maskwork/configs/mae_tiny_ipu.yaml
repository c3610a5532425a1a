# A check of the IPU path without hardware: a very small MAE on the IPU Model, which needs the Poplar SDK. It has what
# a pod run has but replicas: two IPUs with the decoder looping back, half precision and matmul masks.
# Expect the loss of the same recipe with --device cpu --precision float32, to a few percent; `pytest -m ipu` compares
# them. It has not been run on the IPU Model, and nothing here is published elsewhere.
task: pretrain
method: mae
model: vit_mini_patch8
depth: 4
input_size: 32
decoder_embed_dim: 64
decoder_depth: 2
decoder_num_heads: 2
mask_ratio: 0.75
norm_pix_loss: true

device: ipu_model
precision: float16
masking: matmul
pipeline: [2, 2, 1, 1]
batch_size: 2
gradient_accumulation_count: 8  # four stages need at least seven

generated_data: true
generated_length: 64
epochs: 5
warmup_epochs: 1
blr: 1.6e-2
print_freq: 4
