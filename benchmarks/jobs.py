"""Whole `generate` calls under `mylib.compile`, beside llama.cpp and CTranslate2."""

import argparse
import copy
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import mylib
from benchmarks import ceilings, gguf_models
from benchmarks.models import SMOL
from benchmarks.quantised import quantised
from benchmarks.results import merge_row
from mylib.tools.bench.race import race

TOKENS = 48
GREEDY = {"do_sample": False, "num_beams": 1}
SENTENCE = "The weather is fine today, so we will walk along the river to the old market."
OPENING = (
    "The history of the printing press begins in the fifteenth century, when a goldsmith named"
)

Reply = Callable[[], list[int]]


class Job(NamedTuple):
    model: Any
    reply: Reply
    """Of `model`, whether it is compiled or not."""
    peer: str
    peers_reply: Reply
    options: dict[str, Any] | None = None


def chat(weights: str, peers_weights: str, options: dict[str, Any] | None = None) -> Job:
    from benchmarks.llama_cpp_peer import peer_for

    plain = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(SMOL)(OPENING, return_tensors="pt")
    peer = peer_for(plain, peers_weights, 1, prompt.input_ids.shape[1] + TOKENS)
    if weights == "bfloat16":
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16)
    else:
        model = plain if weights == "float32" else quantised(copy.deepcopy(plain), weights)
    theirs = functools.partial(_greedy, peer, prompt.input_ids, TOKENS, plain.config.eos_token_id)
    return Job(model, _reply(model, **prompt), f"llama.cpp ({peers_weights})", theirs, options)


def from_file(name: str, kind: str, length: int, count: int, activations: str = "int8") -> Job:
    """Both read one GGUF file. llama.cpp always rounds its activations to 8 bits."""
    from benchmarks.llama_cpp_peer import Peer

    file = gguf_models.file(name, kind)
    model, peer = mylib.load_gguf(file), Peer(file, 1, length + count)
    text = transformers.AutoTokenizer.from_pretrained(SMOL)(OPENING * 20, return_tensors="pt")
    prompt = text.input_ids[:, :length] % model.config.vocab_size
    ours = _reply(model, count, input_ids=prompt, attention_mask=torch.ones_like(prompt))
    theirs = functools.partial(_greedy, peer, prompt, count, model.config.eos_token_id)
    return Job(model, ours, f"llama.cpp ({kind})", theirs, {"mylib.activations": activations})


def _greedy(peer: Any, tokens: torch.Tensor, count: int, ends: int | list[int]) -> list[int]:
    peer.forget_from(0)
    position, reply = 0, []
    for _ in range(count):
        logits = peer(tokens, position).numpy().ravel()
        logits[ends] = -float("inf")
        reply.append(int(logits.argmax()))
        tokens, position = torch.tensor([reply[-1:]]), position + tokens.shape[1]
    return reply


def translation(name: str = "google-t5/t5-small") -> Job:
    import ctranslate2

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    source = tokenizer(f"translate English to German: {SENTENCE}", return_tensors="pt")
    words = tokenizer.convert_ids_to_tokens(source.input_ids[0])
    peer = _in_ctranslate2(ctranslate2.Translator, name)

    def theirs() -> list[int]:
        lengths = {"min_decoding_length": TOKENS, "max_decoding_length": TOKENS}
        [result] = peer.translate_batch([words], beam_size=1, **lengths)
        return tokenizer.convert_tokens_to_ids(result.hypotheses[0])

    return Job(model, _reply(model, **source), "CTranslate2", theirs)


def transcription(name: str = "openai/whisper-tiny") -> Job:
    """Of 30 s of noise, which costs what speech does."""
    import ctranslate2

    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    processor = transformers.WhisperProcessor.from_pretrained(name)
    audio = torch.randn(30 * 16000).numpy() / 10
    features = processor(audio, sampling_rate=16000, return_tensors="pt").input_features
    peer = _in_ctranslate2(ctranslate2.models.Whisper, name)
    prompt = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]

    def theirs() -> list[int]:
        given = ctranslate2.StorageView.from_array(features.contiguous().numpy())
        hidden = [*model.generation_config.suppress_tokens, model.config.eos_token_id]
        # It gives half of `max_length` to the reply.
        settings = {"beam_size": 1, "max_length": 2 * TOKENS, "suppress_tokens": hidden}
        return peer.generate(given, [prompt], **settings)[0].sequences_ids[0]

    ours = _reply(model, input_features=features, language="en", task="transcribe")
    return Job(model, ours, "CTranslate2", theirs)


def _reply(model: Any, count: int = TOKENS, **inputs: Any) -> Reply:
    lengths = {"min_new_tokens": count, "max_new_tokens": count}
    return lambda: model.generate(**inputs, **lengths, **GREEDY)[0, -count:].tolist()


def _in_ctranslate2(kind: Any, name: str) -> Any:
    from ctranslate2.converters import TransformersConverter

    with tempfile.TemporaryDirectory() as folder:
        TransformersConverter(name).convert(folder, force=True)
        return kind(folder, compute_type="float32", intra_threads=torch.get_num_threads())


JOBS: dict[str, Callable[[], Job]] = {
    "smollm2-bfloat16": functools.partial(chat, "bfloat16", "BF16"),
    "smollm2-float32": functools.partial(chat, "float32", "F32"),
    "smollm2-int8": functools.partial(chat, "int8", "Q8_0"),
    "smollm2-int4": functools.partial(chat, "int4", "Q4_0", {"mylib.activations": "int8"}),
    **{
        f"{name}-{kind}{suffix}": functools.partial(from_file, name, kind, *lengths)
        for name, suffix, lengths in (
            ("smollm2", "", (16, TOKENS)),
            ("billion", "", (16, TOKENS)),
            ("billion", "-prompt", (256, 1)),
        )
        for kind in gguf_models.KINDS
    },
    "billion-Q4_K_M-float": functools.partial(from_file, "billion", "Q4_K_M", 16, TOKENS, "float"),
    "moe-Q4_K_M": functools.partial(from_file, "moe", "Q4_K_M", 16, TOKENS),
    "whisper-tiny": transcription,
    "t5-small": translation,
}


def run(name: str, seconds: float) -> dict[str, Any]:
    torch.compiler.reset()
    torch.manual_seed(0)
    job = JOBS[name]()
    eagers = job.reply()
    mylib.compile(job.model, options=job.options)
    replies = {"mylib": job.reply, job.peer: job.peers_reply}
    agreeing = {who: _agreeing(reply(), eagers) for who, reply in replies.items()}
    result = race(name, replies | ceilings.contenders(with_memory=True), seconds, pause=0.05)
    limits = ceilings.take_from(result.timings)
    timings = {who: timing.model_dump() for who, timing in result.timings.items()}
    for who, timing in result.timings.items():
        print(f"{name}, {who}: {timing.median_ms:.0f} ms; {agreeing[who]} tokens are eager's")
    print(f"ceilings: {limits}", flush=True)
    return {"peer": job.peer, "timings": timings, "agreeing": agreeing, "ceilings": limits}


def _agreeing(reply: list[int], eagers: list[int]) -> int:
    """How many tokens come before the first that differs."""
    pairs = list(zip(reply, eagers, strict=True))
    return next((index for index, (a, b) in enumerate(pairs) if a != b), len(pairs))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jobs", description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=list(JOBS))
    parser.add_argument("--seconds", type=float, default=20.0, help="how long to time each")
    parser.add_argument("--json", type=Path, help="the file to merge the rows into")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    for name in arguments.jobs:
        row = run(name, arguments.seconds)
        if arguments.json:
            merge_row(arguments.json, name, row)


if __name__ == "__main__":
    main()
