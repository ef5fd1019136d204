"""Every use of torch's private interfaces in this package."""

import functools

import torch
from torch.utils._pytree import tree_map_only

without_function_modes = torch._C.DisableTorchFunction
map_tensors = functools.partial(tree_map_only, torch.Tensor)
