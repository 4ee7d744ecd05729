import base64
import concurrent.futures
import http.client
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

from nn import pretrained
from tests.pretrained import tiny


def post(port, path, body, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    connection.request("POST", f"/v1/{path}", body if isinstance(body, str) else json.dumps(body), headers)
    with connection.getresponse() as response:
        status, content = response.status, response.read()
    connection.close()
    return json.loads(content) if status == 200 else status


def check_answers(port, embedder, reranker, tagger):
    texts = [*tiny.TEXTS, "Anna\ud800"]
    vectors = pretrained.Embedder(embedder).embed(texts)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda text: post(port, "embeddings", {"input": text}), texts))
    tiny.close([answer["data"][0]["embedding"] for answer in answers], vectors)
    data = post(port, "embeddings", {"input": texts, "encoding_format": "base64"})["data"]
    tiny.close([np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in data], vectors)

    scores = pretrained.Classifier(reranker).predict_proba(["card"] * len(texts), texts)[:, 0]
    results = post(port, "rerank", {"query": "card", "documents": texts, "top_n": 3})["results"]
    assert [each["index"] for each in results] == np.argsort(-scores)[:3].tolist()
    tiny.close([each["relevance_score"] for each in results], np.sort(scores)[:-4:-1])
    assert post(port, "entities", {"input": texts})["entities"] == pretrained.Tagger(tagger).entities(texts)


def check_refusals(port):
    for body in ["{", "[]", "[" * 5000, {}, {"input": [1]}, {"input": "a", "dimensions": 3}]:
        assert post(port, "embeddings", body) == 400
    assert post(port, "rerank", {"query": "a", "documents": ["b"], "top_n": -1}) == 400
    assert (
        post(port, "entities", {"input": ["a"] * 257})
        == post(port, "entities", {"input": "a" * 100_001})
        == 413
    )
    assert post(port, "embeddings", "", **{"Content-Length": str(2**20 + 1)}) == 413
    assert post(port, "embeddings", {"input": []})["data"] == []


def test_it_answers_as_the_library_does_and_refuses_what_is_past_its_limits(torch, tmp_path):
    models = {
        "embedder": tiny.write(tmp_path / "embedder", "bert"),
        "reranker": tiny.write(tmp_path / "reranker", "bert", "ForSequenceClassification", num_labels=1),
        "tagger": tiny.write(tmp_path / "tagger", "bert", "ForTokenClassification", num_labels=3),
    }
    options = [
        f"--{name}={value}" for name, value in (models | {"port": 0, "store": tmp_path / "store"}).items()
    ]
    command = [sys.executable, Path(__file__).parents[2] / "examples" / "serve.py", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            found = (re.search(r"running on http://127\.0\.0\.1:(\d+)", line) for line in server.stderr)
            port = int(next(filter(None, found))[1])
            check_answers(port, **models)
            check_refusals(port)
        finally:
            server.terminate()
        assert "Traceback" not in server.stderr.read()
