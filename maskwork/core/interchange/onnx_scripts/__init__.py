"""Scripts that an ONNX export carries. They are copied, never imported here, and need neither maskwork nor torch."""
