"""Random programs around the built-in ops, held against eager PyTorch.

    python -m tests.random_graphs --programs 10000 --seed 0 --jobs 2

A seed picks one of `spellings`, and `building` applies a few `mutations` to it. The result is
Python source (`program`), which `judging` runs eagerly, in float64 and compiled.
"""
