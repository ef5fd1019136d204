"""The GPU suite's whole models: few layers of realistic width, with random weights."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import mylib
from benchmarks import training
from benchmarks.case import Case
from benchmarks.gpu_sizes import Sizes
from mylib.tools.models.demo import Block

PROMPT, NEW_TOKENS = 1024, 32


class Models(Sizes):
    def models(self) -> dict[str, Callable[[], Case]]:
        decoding = [("bfloat16", 1), *((x, rows) for x in self.formats[:2] for rows in (1, 8))]
        return {
            "llama-step": functools.partial(self.step, "Llama"),
            "gemma2-step": functools.partial(self.step, "Gemma2"),
            "generate": self.generate,
            **{f"decode-{x}-{n}": functools.partial(self.decode, x, n) for x, n in decoding},
            "llama": self.prefill,
            "transformer": self.transformer,
        }

    def transformer(self) -> Case:
        width = self.size(768)
        blocks = [Block(width, max(width // 64, 1)) for _ in range(1 if self.tiny else 6)]
        return Case(nn.Sequential(*blocks).to(self.dtype).eval(), (self.randn(16, 512, 768),))

    def language_model(self, family: str, layers: int, width: int, hidden: int, words: int) -> Any:
        import transformers

        heads = 2 if self.tiny else width // 128
        config = getattr(transformers, f"{family}Config")(
            num_hidden_layers=1 if self.tiny else layers,
            hidden_size=self.size(width),
            intermediate_size=self.size(hidden),
            vocab_size=self.size(words),
            num_attention_heads=heads,
            num_key_value_heads=max(heads // 4, 1),
            head_dim=self.size(128),
        )
        # With SDPA, transformers leaves out Gemma 2's soft cap.
        how = {"attn_implementation": "eager" if family == "Gemma2" else "sdpa"}
        return transformers.AutoModelForCausalLM.from_config(config, dtype=self.dtype, **how).eval()

    def step(self, family: str) -> Case:
        model = self.language_model(family, 2, 2048, 5632, 49152)
        return training.language_model(model, self.size(4), self.size(2048))

    def prefill(self) -> Case:
        model = self.language_model("Llama", 2, 2048, 5632, 49152)
        tokens = torch.randint(model.config.vocab_size, (self.size(4), self.size(2048)))
        return Case(lambda tokens: model.model(tokens, use_cache=False)[0], (tokens,))

    def decoder(self, format: str, batch: int) -> tuple[Any, Tensor, Any]:
        """Four layers of Llama 3 8B, a prompt and a static cache. The head is not quantised."""
        from transformers import StaticCache

        model = self.language_model("Llama", 4, 4096, 14336, 32000)
        self.quantise(model.model, format)
        prompt = torch.randint(model.config.vocab_size, (batch, self.size(PROMPT)))
        return model, prompt, StaticCache(config=model.config, max_cache_len=2 * self.size(PROMPT))

    @torch.no_grad()
    def decode(self, format: str, batch: int) -> Case:
        """One token for each sequence, always at the same place."""
        model, prompt, cache = self.decoder(format, batch)
        model(prompt, past_key_values=cache, logits_to_keep=1)

        def step(tokens: Tensor) -> Tensor:
            for layer in cache.layers:
                layer.cumulative_length.fill_(prompt.shape[1])
            return model(tokens, past_key_values=cache).logits

        return Case(step, (prompt[:, :1].contiguous(),), replays=True)

    def generate(self) -> Case:
        """The prompt runs eagerly, as transformers has it. Later tokens would drift apart."""
        model, prompt, cache = self.decoder("bfloat16", 1)
        plain, count = model.forward, self.size(NEW_TOKENS)
        how = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
        how |= {"disable_compile": True, "output_logits": True, "return_dict_in_generate": True}

        def reply(own: Any) -> Tensor:
            cache.reset()
            given = {"past_key_values": cache, "attention_mask": torch.ones_like(prompt)}
            return own.generate(prompt, **given, **how, pad_token_id=0).logits[1]

        def driver(function: Any, args: Any) -> Callable[[], Tensor]:
            @functools.wraps(plain)
            def forward(input_ids: Tensor, **given: Any) -> Any:
                return (function if input_ids.shape[1] == 1 else plain)(input_ids, **given)

            def run() -> Tensor:
                model.forward = forward
                return reply(model)

            return run

        options = {"mylib.select": "always"} if self.tiny else {}
        whole = mylib.compile(copy.deepcopy(model), options=options)
        extras = {"mylib.compile": functools.partial(reply, whole)}
        return Case(plain, (), driver=driver, replays=True, extras=extras)
