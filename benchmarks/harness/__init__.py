"""The cases, the timing and the tables that `pytest benchmarks` and `gpu_check.py` share."""
