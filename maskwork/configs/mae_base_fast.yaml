extends: mae_base
decode_ratio: 0.34
decoder_depth: 4
sampler: rising
rising_scales: [0.57, 0.72]
