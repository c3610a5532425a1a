# vjepa_tiny on batches of one aspect ratio and view count, from videos or from scenes (folders of ordered images).
# Each step takes one of three resolutions and one of two view counts. It shows the sampler; its time and accuracy
# were not measured.
extends: vjepa_tiny
sampler: views
resolutions: [32x32, 32x40, 40x32]
frames: [4, 8]
frame_stride: 1
