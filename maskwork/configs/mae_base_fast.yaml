# mae_base with less work a step, and so a different result: it decodes a third of the hidden patches with a single
# block. The encoder is the same ViT-B/16, at 224 px.
# Its speed was measured here (docs/performance.md). Its accuracy was not: the changes were judged on mae_tiny.
extends: mae_base
decode_ratio: 0.34
decoder_depth: 1
