# mae_base with less work a step, and so a different result: it decodes a third of the hidden patches with half the
# decoder's blocks, and rises from 128 px through 160 to 224. The encoder is the same ViT-B/16.
# Its speed was measured here (docs/performance.md). Its accuracy was not: the changes were judged on mae_tiny_fast.
extends: mae_base
decode_ratio: 0.34
decoder_depth: 4
sampler: rising
rising_scales: [0.57, 0.72]
