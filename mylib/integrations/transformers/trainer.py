"""`Trainer` and trl's trainers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mylib.integrations import callers, torch_private

_HOOK = "make_inputs_require_grad"


class _RequiringGrad:
    """Stands in for the hook of `enable_input_require_grads`, which would end the graph."""

    def __init__(self, device: torch.device) -> None:
        self._zero = torch.zeros((), device=device, requires_grad=True)

    def __call__(self, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        if output.requires_grad:
            return output
        is_traced = torch.compiler.is_dynamo_compiling()
        return output - self._zero if is_traced else output.requires_grad_()


def make_hooks_traceable(model: nn.Module) -> None:
    """Checkpointing adds them. Where a user's hook may keep the embeddings, those stay a leaf."""
    for module in model.modules():
        if hooks := torch_private.forward_hooks(module):
            names = {key: getattr(x, "__name__", "") for key, x in hooks.items()}
            theirs = [key for key, name in names.items() if name.startswith(_HOOK)]
            ours = [key for key, hook in hooks.items() if isinstance(hook, _RequiringGrad)]
            if theirs and len(theirs) + len(ours) == len(hooks):
                device = next(module.parameters(), torch.empty(0)).device
                hooks.update(dict.fromkeys(theirs, _RequiringGrad(device)))


def has_head_of_trl(model: nn.Module) -> bool:
    """Then `forward` calls the backbone, and runs a chunked head that is best left as it is."""
    function = getattr(vars(model).get("forward"), "__func__", None)
    return getattr(function, "__globals__", {}).get("__name__", "").startswith("trl.")


def reads_loss_alone(kwargs: dict[str, Any]) -> bool:
    """Whether the result goes straight to `Trainer`'s `compute_loss`, which drops the logits."""
    if kwargs.get("labels") is None:
        return False
    caller = callers.receiver()
    is_trainer = caller[:2] == ("transformers.trainer", "compute_loss")
    return is_trainer and caller.variables.get("return_outputs") is False


def loss_alone(output: Any) -> Any:
    """With no logits among the graph's results, the fused loss need not store them."""
    if isinstance(output, Mapping):
        return {"loss": output["loss"]} if "loss" in output else output
    return output[:1]
