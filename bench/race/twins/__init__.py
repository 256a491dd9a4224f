"""Triton kernels for the samples that neither Liger-Kernel nor fla-core has."""
