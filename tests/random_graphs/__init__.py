"""Random programs around the built-in ops, held against eager PyTorch.

    python -m tests.random_graphs --programs 3000 --seed 0 --jobs 2

A seed picks one of `spellings`, and `building` applies a few `mutations` to it. The result is
Python source (`program`), which `judging` compiles in one of `situations` and holds against the
`oracle`.
"""
