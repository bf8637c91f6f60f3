"""Traces Python code, and reads an activation out of it as a formula. `fuse` builds on this too."""
