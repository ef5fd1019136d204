"""Views of a part of a tensor, whose strides and neighbours a later node or the caller can see."""

from torch import fx

from mylib.compile_backend import torch_private
from mylib.compile_backend.form.normalize import op_name

_PARTS = frozenset({"slice", "select", "split", "split_with_sizes", "unbind", "expand", "diagonal"})
_READS_STRIDES = ("stride", "storage", "_reshape_alias")


def is_alias(node: fx.Node) -> bool:
    if op_name(node) == "getitem":
        return is_alias(node.all_input_nodes[0])
    return getattr(node.target, "is_view", False) or op_name(node) == "_unsafe_view"


def back_to_base(node: fx.Node) -> list[fx.Node]:
    """The node, what it is a view of, and so on to the node that owns the memory."""
    chain = [node]
    while is_alias(chain[-1]):
        chain.append(chain[-1].all_input_nodes[0])
    return chain


def is_part(node: fx.Node) -> bool:
    return op_name(node) in _PARTS


def is_simple_part(node: fx.Node) -> bool:
    """Whether it is the start of one axis of a whole tensor, or one index along it."""
    given = torch_private.named_arguments(node) or {}
    is_head = op_name(node) == "slice" and not given["start"] and given["step"] == 1
    is_index = op_name(node) == "select" and isinstance(given["index"], int)
    return (is_head or is_index) and not any(map(is_part, back_to_base(node)[1:]))


def shows_strides(node: fx.Node, to_caller: bool = True) -> bool:
    """To the caller, to `as_strided`, or to an op that we do not know."""
    for user in (user for user in node.users if to_caller or user.op != "output"):
        name = torch_private.qualified_name(user.target) or ""
        if any(word in name for word in _READS_STRIDES):
            return True
        is_known = name.startswith(("aten::", "prims::", "mylib::", "mylib_runtime::"))
        if shows_strides(user, to_caller) if is_alias(user) else not is_known:
            return True
    return False
