"""Rewards-to-go: three passes as written, one under mylib."""

import torch

import mylib


def returns(rewards: torch.Tensor) -> torch.Tensor:
    return rewards.flip(0).cumsum(0).flip(0)


if __name__ == "__main__":
    rewards = torch.randn(2048, 1024)
    print(mylib.explain(returns, (rewards,)))
    print(mylib.bench(returns, (rewards,), seconds=2))
    torch.testing.assert_close(mylib.ops.reverse_cumsum(rewards, dim=0), returns(rewards))
