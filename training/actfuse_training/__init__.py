"""DINO pretraining, fine-tuning and the command line.

Nothing is imported here: the command line must choose Triton's mode before Triton loads.
"""
