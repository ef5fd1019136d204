import pytest
import torch

import mylib
from tests.integrations.models import hf, saved_bert

pytestmark = pytest.mark.usefixtures("no_codegen")

TEXTS = ["a b " * n for n in (*range(20, 84), *[9] * 32, 3)]


def test_an_embedder_and_a_reranker_in_one_process(all_compiled, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    embedder = library.SentenceTransformer(saved_bert(hf.BertModel, tmp_path / "a"), device="cpu")
    folder = saved_bert(hf.BertForSequenceClassification, tmp_path / "b", num_labels=1)
    reranker, pairs = library.CrossEncoder(folder, device="cpu"), [("a", x) for x in TEXTS]
    jobs = {
        embedder: lambda: (embedder.encode(TEXTS), embedder.encode_query("a b")),
        reranker: lambda: (reranker.predict(pairs), reranker.predict(pairs[:1])),
    }
    with torch._dynamo.config.patch(recompile_limit=1):
        for model, job in jobs.items():
            expected = job()
            mylib.compile(model, warm=True)
            warmed = len(mylib.status(model).graphs)
            with all_compiled(model, min(warmed, 4)):
                torch.testing.assert_close(job(), expected)


def test_a_pipeline(all_compiled, tmp_path):
    folder = saved_bert(hf.BertForSequenceClassification, tmp_path)
    pipeline = hf.pipeline("text-classification", folder, device="cpu")

    def scores():
        return [x["score"] for x in pipeline(TEXTS[:9], batch_size=4)]

    expected = scores()
    assert mylib.compile(pipeline, warm=True) is pipeline
    with all_compiled(pipeline, len(mylib.status(pipeline).graphs)):
        assert scores() == pytest.approx(expected, rel=1e-5)
