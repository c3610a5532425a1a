"""Scripts that an ONNX export carries. They are copied, never imported here, and use only maskwork's public names."""
