"""The Triton kernels, each with the launcher that sizes its grid and allocates its results."""
