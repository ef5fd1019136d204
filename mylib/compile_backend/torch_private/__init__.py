"""Every use of torch's private interfaces in this package. Call sites say `torch_private.name`."""

# ruff: noqa: F401

from mylib.compile_backend.torch_private.assumptions import (
    Assumptions,
    OwnSize,
    collecting_assumptions,
    has_sizes_from_data,
    were_replaced,
)
from mylib.compile_backend.torch_private.autograd import (
    aten_call,
    checkpoint_of,
    is_accumulation,
    is_detach,
    is_of_derivative,
    is_replayed_view,
    mark_as_accumulation,
    mark_as_backward,
    may_require_grad,
    sequence_number,
    source_calls,
)
from mylib.compile_backend.torch_private.backups import Backup, copy_of_whole, forget_traced_regions
from mylib.compile_backend.torch_private.dynamo import (
    code_being_compiled,
    forget_compiled,
    graph_break,
    has_traced_overrides,
    is_restart,
    omit_pregraph_range,
    python_floats,
    source_name,
    trace_artifact,
    unlimited_recompiles,
    without_overrides,
)
from mylib.compile_backend.torch_private.floats import watching_floats
from mylib.compile_backend.torch_private.graphs import (
    control_flow_of,
    drop_dead_nodes,
    input_position,
    is_functionalized_write,
    is_joint,
    is_of_backward,
    is_outermost,
    is_tangent,
    lift_zero_budget,
    makes_number_from_data,
    module_path,
    saved_results,
    will_be_frozen,
    written_by_forward_alone,
)
from mylib.compile_backend.torch_private.inductor import (
    compile_graph,
    compile_with_inductor,
    eager_backward,
    has_probed_vector_instructions,
    inductor_cache_folder,
    inductor_has_compiler,
    inductor_setting,
    inductor_settings,
    is_deterministic,
    is_freezing,
    keep_gpu_busy,
    lower_to_python,
    lower_with_inductor,
    pass_after_users,
    trust_vector_instructions,
    tuning,
    uncached,
    uses_cuda_graphs,
    with_short_loops_serial,
)
from mylib.compile_backend.torch_private.loops import building_in_background, finish_building
from mylib.compile_backend.torch_private.parts import (
    as_backend_input,
    copy_input,
    empty_fake,
    is_dynamos_whole_graph,
    is_static_input,
    part_of,
    setting_that_needs_whole_graphs,
)
from mylib.compile_backend.torch_private.schemas import (
    arguments_by_name,
    integer_parameters,
    is_random,
    mutates,
    named_arguments,
    qualified_name,
)
from mylib.compile_backend.torch_private.size_nodes import size_node
from mylib.compile_backend.torch_private.strides import force_stride_order
from mylib.compile_backend.torch_private.symbols import (
    at_hint,
    at_larger_sizes,
    expression,
    has_hints,
    hint,
    is_symbolic,
    shape_environment,
)
from mylib.compile_backend.torch_private.tracing import (
    fake_mode_of,
    fresh_fake_mode,
    mode_of,
    observing_ops,
    outside_tracing,
    quiet_fakes,
    rounded,
    trace_to_aten,
    unobserved_autograd,
)
from mylib.compile_backend.torch_private.values import (
    constant_value,
    copy_constant,
    device_of,
    flattened,
    is_dense,
    overrides_functions,
    propagate,
    tensors_within,
)
from mylib.compile_backend.torch_private.wrappers import (
    Interface,
    collecting_artifacts,
    interface_of,
    mark_dynamic_axes,
    wrap_call,
    wrapper_of,
)
