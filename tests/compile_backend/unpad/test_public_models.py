"""transformers' encoders and sentence-transformers' poolings, as they are written."""

import pytest
import torch

import mylib
from mylib.compile_backend.recorder import Recorder
from mylib.compile_backend.unpad import unpadding
from tests.compile_backend.unpad.encoders import masks
from tests.helpers import ALWAYS
from tests.integrations.models import hf, saved_bert

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_attention_heads": 2, "pad_token_id": 1}
SIZES |= {"num_hidden_layers": 2, "intermediate_size": 48}
SLOW = [("roberta", "sdpa"), ("distilbert", "sdpa"), ("bert", "eager"), ("modernbert", "sdpa")]
SLOW += [("qwen3", "sdpa"), ("qwen3", "eager"), ("xlm-roberta", "sdpa"), ("electra", "sdpa")]


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(unpadding, "LEAST_WORK", 1)


@torch.inference_mode()
@pytest.mark.parametrize(
    ("name", "attention"),
    [("mpnet", "eager"), *(pytest.param(*x, marks=pytest.mark.slow) for x in SLOW)],
)
def test_classifiers(name, attention):
    own = {"num_key_value_heads": 1, "use_cache": False} if name == "qwen3" else {}
    config = hf.AutoConfig.for_model(name, **SIZES, **own, attn_implementation=attention)
    with torch.inference_mode(False):
        model = hf.AutoModelForSequenceClassification.from_config(config).eval()
    recorder = Recorder()
    compiled = torch.compile(model, backend=recorder, options=ALWAYS)
    for keep in masks(3, 12):
        inputs = {"input_ids": torch.randint(2, 50, (3, 12)).where(keep, 1)}
        inputs["attention_mask"] = keep.long()
        torch.testing.assert_close(compiled(**inputs).logits, model(**inputs).logits)
    counts = [int(note.split()[0]) for note in recorder.notes]
    assert sum(counts) >= (8 if name == "modernbert" else 12) and "skip the padding" in " ".join(
        recorder.notes
    )


@pytest.mark.usefixtures("no_codegen")
def test_only_the_caller_of_encode_gets_no_embeddings_of_tokens(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    model = library.SentenceTransformer(saved_bert(hf.BertModel, tmp_path), device="cpu")
    texts = ["a b " * n for n in (9, 2, 4)]

    def job():
        return model.encode(texts), [
            x["token_embeddings"] for x in model.encode(texts, output_value=None)
        ]

    expected = job()
    mylib.compile(model)
    torch.testing.assert_close(job(), expected)
    assert "skip the padding" in str(mylib.status(model))
