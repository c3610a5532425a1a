"""The back end for CPUs and CUDA devices, in one process or many."""
