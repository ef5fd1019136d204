"""Other ways to run a model fast. Each is optional: one that is missing or fails is left out."""

import copy
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config as inductor_config

from benchmarks.case import Case

Function = Callable[..., Any]


def frozen(case: Case, mode: str | None = None, backend: str = "inductor") -> Function:
    # The option is there to give this entry a place of its own in Dynamo's cache.
    options = {"freezing": True, **torch._inductor.list_mode_options(mode or "default")}
    compiled = torch.compile(case.function, backend=backend, options=options, dynamic=False)

    def run(*args: Any, **kwargs: Any) -> Any:
        inductor_config.freezing = True  # Dynamo reads the global flag
        try:
            return compiled(*args, **kwargs)
        finally:
            inductor_config.freezing = False

    return run


def onnx_runtime(case: Case) -> Function:
    return _onnx_session(_exported(case))


def onnx_runtime_int8(case: Case) -> Function:
    """Its own dynamic quantisation of the float model."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    model, file = onnx.load(_exported(case)), f"{_exported(case)}.int8"
    model.graph.ClearField("value_info")  # the quantiser changes shapes, and would trip over these
    quantize_dynamic(model, file, op_types_to_quantize=["MatMul"], per_channel=True)
    return _onnx_session(file)


def _onnx_session(file: str) -> Function:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file, settings)
    names = [entry.name for entry in session.get_inputs()]
    return lambda *args: torch.from_numpy(
        session.run(None, {name: x.numpy() for name, x in zip(names, args, strict=True)})[0]
    )


def openvino(case: Case) -> Function:
    from openvino import Core

    # Left alone, OpenVINO would compute a float32 model in bfloat16.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = Core().compile_model(_exported(case), "CPU", settings).create_infer_request()
    return lambda *args: torch.from_numpy(
        request.infer([x.numpy() for x in args], share_outputs=True)[0]
    )


def zentorch(case: Case) -> Function:
    import zentorch  # noqa: F401

    # It reorders weights in place, which would spoil them for the other contenders.
    return torch.compile(copy.deepcopy(case.function), backend="zentorch", dynamic=False)


_folder = tempfile.TemporaryDirectory()


def _exported(case: Case) -> str:
    if not case.exportable:
        raise NotImplementedError("this case is not exported")
    file = Path(_folder.name, f"{id(case)}.onnx")
    if not file.exists():
        torch.onnx.export(case.function, case.args, file, dynamo=True, verbose=False)
    return str(file)


# zentorch changes Inductor's global config, so it comes last.
PEERS: dict[str, Callable[[Case], Function]] = {
    "frozen": frozen,
    "frozen-autotuned": lambda case: frozen(case, "max-autotune"),
    "mylib-frozen": lambda case: frozen(case, backend="mylib"),
    "onnxruntime": onnx_runtime,
    "openvino": openvino,
    "zentorch": zentorch,
}
