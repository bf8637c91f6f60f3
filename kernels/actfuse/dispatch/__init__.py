"""Chooses how a layer runs, and puts its forward and backward passes together from kernels."""
