# mae_tiny with less work, and so a different result: it decodes a third of the hidden patches with a single block, and
# stops sooner. docs/performance.md has its time and accuracy.
extends: mae_tiny
decode_ratio: 0.34
decoder_depth: 1
epochs: 24
warmup_epochs: 3.75
