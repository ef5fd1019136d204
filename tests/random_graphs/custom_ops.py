"""A user's op that writes to its argument. Programs call it as `torch.ops.random_graphs.bump`."""

import torch


@torch.library.custom_op("random_graphs::bump", mutates_args=("x",))
def bump(x: torch.Tensor) -> None:
    x.add_(1)
