"""Generalised advantage estimation for a batch of environments, in one scan."""

import torch

import mylib

STEPS, ENVIRONMENTS, GAMMA, LAMBDA = 2048, 64, 0.99, 0.95

rewards = torch.randn(STEPS, ENVIRONMENTS)
values = torch.randn(STEPS + 1, ENVIRONMENTS)  # the last row is the value after the last step
goes_on = torch.rand(STEPS, ENVIRONMENTS) > 0.01  # false where a step ends its episode

errors = rewards + GAMMA * goes_on * values[1:] - values[:-1]
advantages = mylib.ops.discounted_cumsum(errors, GAMMA * LAMBDA * goes_on, dim=0)
returns = mylib.ops.discounted_cumsum(rewards, GAMMA * goes_on, dim=0, initial=values[-1])

advantage = torch.zeros(ENVIRONMENTS)
for step in reversed(range(STEPS)):
    advantage = errors[step] + GAMMA * LAMBDA * goes_on[step] * advantage
torch.testing.assert_close(advantages[0], advantage)
print(f"mean advantage {advantages.mean():.4f}, mean return {returns.mean():.4f}")
