"""Every use of torch's private interfaces in this package."""

import torch

without_function_modes = torch._C.DisableTorchFunction
