"""Graphcore IPUs, through PopTorch. `sdk`, `pod`, `placement` and `memory` can be imported without the SDK."""
