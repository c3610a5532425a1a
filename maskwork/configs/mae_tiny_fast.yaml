extends: mae_tiny
decode_ratio: 0.34
decoder_depth: 1
sampler: rising
rising_scales: [0.5, 0.75]
