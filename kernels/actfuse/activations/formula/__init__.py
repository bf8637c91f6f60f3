"""Activations written as formulas in x (docs/formulas.md). `registry` is the entry point."""
