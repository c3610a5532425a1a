# The default recipe: a very small MAE that learns from a few thousand images in minutes on a laptop.
# docs/results.md has its accuracy and time.
task: pretrain
method: mae
model: vit_mini_patch8
input_size: 64
decoder_embed_dim: 64
decoder_depth: 2
decoder_num_heads: 2
mask_ratio: 0.85
decode_ratio: 0.34
norm_pix_loss: true
precision: float32
global_batch_size: 32
epochs: 24
warmup_epochs: 5
blr: 8.0e-3
generated_length: 256
print_freq: 20
eval_every: 800
