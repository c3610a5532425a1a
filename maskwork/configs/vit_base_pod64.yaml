# vit_base_pod16 on 64 IPUs, with the same global batch of 4128 and so the same rate. Start it with poprun, as four
# instances (docs/ipu.md). Expect the accuracy that Graphcore publishes for its own application, 83.37% top-1 after
# vit_base_finetune. Nothing was measured here: this recipe has not been run or compiled on an IPU.
extends: vit_base_pod16
gradient_accumulation_count: 43
replica: 16
rts: false
num_workers: 64
print_freq: 10
