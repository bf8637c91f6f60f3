"""Runs the PTX that Triton compiles, on a CPU, with one NumPy lane for each GPU thread.

| File | Job |
|---|---|
| `gpu` | stands in for the GPU under Triton and actfuse. Start here |
| `ptx` | parses a kernel |
| `scheduler` | runs a launch: branches, predicates and barriers |
| `threads` | the registers and other state of a batch of programs |
| `memory`, `races` | global and shared memory, and their checks |
| `instructions/` | what each instruction does. To teach it a new one, add a function there |
"""
