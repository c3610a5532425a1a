# mae_tiny with less work, and so a different result: it decodes a third of the hidden patches with half the decoder,
# rises from 32 px through 48 to 64, and stops sooner.
# Measured here on 2,134 flower photographs: mae_tiny's linear probe or better, in a third of its time.
extends: mae_tiny
decode_ratio: 0.34
decoder_depth: 1
sampler: rising
rising_scales: [0.5, 0.75]
epochs: 45
