"""Compiles many architectures with every kernel forced, and compares them with eager.

Run `python -m benchmarks.architectures --publish`. The models are small and random, so nothing is
downloaded. It needs transformers and timm.
"""

import argparse
import copy
import multiprocessing
import re
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import mylib
from benchmarks.models import FAMILIES
from benchmarks.unet import UNet
from mylib.compile_backend.recorder import Recorder
from mylib.compile_backend.report import records
from mylib.numerics.float64 import widened

OPTIONS = {"mylib.strict": True, "mylib.select": "always"}
Model = tuple[nn.Module, dict[str, Tensor]]

_SIZES = {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 4}
_TEXT = _SIZES | {"intermediate_size": 96, "vocab_size": 300, "pad_token_id": 0}
_GROUPED = _TEXT | {"num_key_value_heads": 2, "head_dim": 16}
_SEQ2SEQ = {"d_model": 64, "vocab_size": 300, "pad_token_id": 0, "decoder_start_token_id": 1}
_BART = _SEQ2SEQ | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 1, "attention_heads": 4, "ffn_dim": 96}.items()
}


def from_transformers(kind: str, head: str, eager: bool = False, **settings: Any) -> Model:
    import transformers

    config = transformers.AutoConfig.for_model(kind, use_cache=False, **settings)
    for name, value in config.to_dict().items():  # no two runs would drop the same values
        if re.search("dropout|pdrop|layerdrop", name) and isinstance(value, float):
            setattr(config, name, 0.0)
    loader = getattr(transformers, f"AutoModelFor{head}")
    model = loader.from_config(config, attn_implementation="eager" if eager else None)
    if head == "ImageClassification":
        return model, {"pixel_values": torch.randn(2, 3, 32, 32), "labels": torch.tensor([0, 1])}
    tokens, mask = torch.randint(3, 300, (2, 12)), torch.ones(2, 12, dtype=torch.long)
    mask[0, 9:] = 0
    labels = tokens.masked_fill(mask == 0, -100)
    return model, {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def from_timm(name: str, **settings: Any) -> Model:
    import timm

    return timm.create_model(name, num_classes=10, **settings), {"x": torch.randn(2, 3, 32, 32)}


def speech_model() -> Model:
    import transformers

    widths = {"conv_dim": (32,) * 7, "intermediate_size": 96, "classifier_proj_size": 32}
    dropped = ("hidden_dropout", "attention_dropout", "activation_dropout", "layerdrop")
    config = transformers.Wav2Vec2Config(
        **_SIZES, **widths, **dict.fromkeys(dropped, 0.0), mask_time_prob=0.0
    )
    inputs = {"input_values": torch.randn(2, 4000), "labels": torch.tensor([0, 1])}
    return transformers.Wav2Vec2ForSequenceClassification(config), inputs


def _decoder(kind: str, **settings: Any) -> Callable[[], Model]:
    return partial(from_transformers, kind, "CausalLM", **settings)


def _encoder(kind: str, **settings: Any) -> Callable[[], Model]:
    return partial(from_transformers, kind, "MaskedLM", **_TEXT | settings)


_EXPERTS = _GROUPED | {"num_experts_per_tok": 2, "moe_intermediate_size": 48}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_hidden_layers": 2}
GENERATORS: dict[str, Callable[[], Model]] = {
    "mixtral": _decoder("mixtral", **_EXPERTS, num_local_experts=4),
    "qwen3_moe": _decoder("qwen3_moe", **_EXPERTS, num_experts=8),
    "olmoe": _decoder("olmoe", **_EXPERTS, num_experts=8),
    "deepseek_v3": _decoder(
        "deepseek_v3",
        **_TEXT | _LATENT | {"num_experts_per_tok": 2, "moe_intermediate_size": 48},
        n_routed_experts=8,
        n_group=2,
        topk_group=1,
        first_k_dense_replace=0,
        num_key_value_heads=4,
        v_head_dim=16,
    ),
    "mamba2": _decoder(
        "mamba2", **_TEXT, num_heads=4, head_dim=32, n_groups=2, state_size=16, chunk_size=8
    ),
    "qwen3_next": _decoder(
        "qwen3_next",
        **_EXPERTS | _DELTA | {"linear_key_head_dim": 16, "linear_value_head_dim": 24},
        layer_types=["linear_attention", "full_attention"],
        num_experts=4,
        shared_expert_intermediate_size=48,
    ),
}
"""Their steps of one token take other paths than a prompt, so their `generate` is compared too."""

_VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 64, "depth": 1, "num_heads": 4}
MODELS: dict[str, Callable[[], Model]] = {
    **{
        kind: _decoder(kind, **_GROUPED)
        for kind in ("llama", "mistral", "qwen3", "gemma3_text", "phi3", "cohere", "olmo2")
    },
    "gemma2": _decoder("gemma2", eager=True, **_GROUPED),
    "gpt2": _decoder("gpt2", **_SIZES, vocab_size=300),
    "gptj": _decoder("gptj", **_SIZES, vocab_size=300, rotary_dim=8),
    "gpt_neox": _decoder("gpt_neox", **_TEXT),
    "bloom": _decoder("bloom", **_SIZES, vocab_size=300),
    "falcon": _decoder("falcon", **_SIZES, vocab_size=300),
    "opt": _decoder("opt", **_SIZES, vocab_size=300, ffn_dim=96, word_embed_proj_dim=64),
    **GENERATORS,
    "bert": _encoder("bert"),
    "albert": _encoder("albert", embedding_size=32),
    "deberta-v2": _encoder("deberta-v2"),
    "mpnet": _encoder("mpnet", pad_token_id=1),
    "modernbert": _encoder("modernbert"),
    "t5": partial(
        from_transformers, "t5", "Seq2SeqLM", True, num_layers=1, d_ff=96, d_kv=8, **_SEQ2SEQ
    ),
    "bart": partial(from_transformers, "bart", "Seq2SeqLM", **_BART),
    "dinov2": partial(
        from_transformers, "dinov2", "ImageClassification", image_size=32, patch_size=8, **_SIZES
    ),
    "timm vit": partial(from_timm, "vit_tiny_patch16_224", **_VIT),
    "timm eva02": partial(from_timm, "eva02_tiny_patch14_224", **_VIT),
    "timm swin": partial(
        from_timm,
        "swin_tiny_patch4_window7_224",
        img_size=32,
        window_size=4,
        depths=(2,),
        num_heads=(2,),
        embed_dim=32,
        drop_path_rate=0.0,
    ),
    "timm convnext": partial(
        from_timm, "convnext_tiny", depths=(1, 1, 1, 1), dims=(16, 16, 32, 32)
    ),
    **{f"timm {name}": partial(from_timm, name) for name in FAMILIES},
    "u-net": lambda: (UNet(), {"x": torch.randn(2, 3, 32, 32)}),
    "wav2vec2": speech_model,
    "timm mixer": partial(from_timm, "mixer_s16_224", img_size=32),
}


def results(
    model: nn.Module, function: Any, inputs: dict[str, Tensor], trains: bool
) -> list[Tensor]:
    if not trains:
        with torch.no_grad():
            return [function(inputs)]
    loss = function(inputs)
    return [
        loss.detach(),
        *torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True),
    ]


def function_of(model: nn.Module, trains: bool) -> Callable[[dict[str, Tensor]], Tensor]:
    def call(inputs: dict[str, Tensor]) -> Tensor:
        if "x" in inputs:
            return model(inputs["x"]).sin().mean() if trains else model(inputs["x"])
        if trains:
            return model(**inputs).loss
        return model(**inputs).logits

    return call


def try_model(name: str, quick: bool) -> list[str]:
    """A row of the table. A cell that starts with FAILED is a failure."""
    torch.set_num_threads(1)
    row = [name]
    for trains in (False, True):
        torch.compiler.reset()
        torch.manual_seed(0)
        try:
            model, inputs = MODELS[name]()
            # Those keep their batch norms frozen. Their last maps have one pixel, and through a
            # norm of two values even eager's float32 gradients are far from float64's.
            model.train(trains and name.removeprefix("timm ") not in FAMILIES)
            row.append(_compare(model, inputs, trains, quick))
            if name in GENERATORS and not trains:
                _compare_tokens(model, inputs["input_ids"], quick)
        except Exception as problem:
            traceback.print_exc(limit=-8)
            row.append(f"FAILED: {' '.join(str(problem).split())[:200]}")
    print(*row, sep=" | ", flush=True)
    return row


def _compare(model: nn.Module, inputs: dict[str, Tensor], trains: bool, quick: bool) -> str:
    function, twin = function_of(model, trains), copy.deepcopy(model).double()
    if hasattr(twin, "set_experts_implementation"):  # the grouped product has no float64
        twin.set_experts_implementation("eager")
    expected = results(twin, function_of(twin, trains), widened(inputs), trains)
    compiled = torch.compile(function, backend=Recorder() if quick else "mylib", options=OPTIONS)
    with torch.profiler.profile() as profile, records.collecting() as parts:
        got = results(model, compiled, inputs, trains)
    noise = 1e-6 * max(y.abs().max().item() for y in expected[trains:])  # some gradients are zero
    for ours, theirs in zip(got, expected, strict=True):
        allowed = 1e-4 * theirs.abs().max().item() + noise
        torch.testing.assert_close(ours.double(), theirs.double(), rtol=0, atol=allowed)
    ran = {
        m[1] for event in profile.events() if (m := re.match(r"mylib::(\w+?)__.*cpp", event.name))
    }
    ops = [op for op in mylib.ops.__all__ if op in ran]
    cell = ", ".join(f"`{op}`" + "*" * (f"{op}_backward" in ran) for op in ops)
    reasons = {x.partition(", at `")[0] for part in parts for x in part.record.without_plan}
    return cell + "".join(f"; a graph runs in Python, since {x}" for x in sorted(reasons))


def _compare_tokens(model: Any, prompt: Tensor, quick: bool) -> None:
    how = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "use_cache": True}
    expected = model.generate(prompt, **how)
    backend = Recorder() if quick else "mylib"
    model.forward = torch.compile(model.forward, backend=backend, options=OPTIONS)
    torch.testing.assert_close(model.generate(prompt, **how), expected)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.architectures", description=__doc__)
    parser.add_argument("names", nargs="*", help="by default all")
    parser.add_argument("--quick", action="store_true", help="without Inductor's code generation")
    parser.add_argument("--publish", action="store_true", help="update docs/architectures.md")
    arguments = parser.parse_args()
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        rows = list(pool.map(partial(try_model, quick=arguments.quick), arguments.names or MODELS))
    if failed := [row[0] for row in rows if any(cell.startswith("FAILED") for cell in row)]:
        sys.exit(f"failed: {', '.join(failed)}")
    if arguments.publish:
        page = Path(__file__).parents[1] / "docs" / "architectures.md"
        head = page.read_text().partition("| --- | --- | --- |\n")
        lines = {line.split(" | ")[0][2:]: line for line in head[2].splitlines(keepends=True)}
        lines |= {row[0]: f"| {' | '.join(row)} |\n" for row in rows}
        page.write_text("".join([*head[:2], *(lines[name] for name in MODELS if name in lines)]))


if __name__ == "__main__":
    main()
