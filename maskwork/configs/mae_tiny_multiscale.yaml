# mae_tiny with batches that change size from step to step, from 48 to 80 px, at a near-constant pixel count.
# It shows the sampler; its time and accuracy were not measured.
extends: mae_tiny
sampler: multiscale
min_crop_size: 48
max_crop_size: 80
max_n_scales: 3
check_scale: 8
batch_multiple: 8
