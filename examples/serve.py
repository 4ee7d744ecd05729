"""Serves embeddings, reranking and entities over HTTP. It needs `pip install ".[examples]"`.

    python examples/serve.py --reranker cross-encoder/ms-marco-MiniLM-L6-v2 --tagger dslim/bert-base-NER
    curl localhost:8000/v1/embeddings -d '{"input": ["I lost my card"]}'
    curl localhost:8000/v1/rerank -d '{"query": "lost card", "documents": ["Rates", "A missing card"], "top_n": 1}'
    curl localhost:8000/v1/entities -d '{"input": "Ada lives in London."}'

/v1/embeddings has the form of OpenAI's. A request may have 1 MiB, 256 texts, and 100,000 characters in all of them.
A larger one gets the status 413, and any request gets 503 while 256 connections are open. The embedder and the reranker
read as much of a text as their models can. There are no passwords, so by default only this machine can connect.
"""

import argparse
import base64
import contextlib
import functools
import json
import os
from collections.abc import Callable
from typing import Any

import numpy as np

import nn
import storage
from common import cli

MOST_BYTES, MOST_TEXTS, MOST_CHARACTERS, MOST_CONNECTIONS = 1 << 20, 256, 100_000, 256
Json = dict[str, Any]


class Refusal(Exception):
    def __init__(self, message: str, status: int = 400) -> None:
        self.message, self.status = message, status


def texts_in(body: Json, field: str, beside: str = "") -> list[str]:
    """One string, or a list of them. The model will read `beside` with each."""
    texts = [body[field]] if isinstance(body.get(field), str) else body.get(field)
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise Refusal(f"{field!r} must be a string or a list of strings")
    if len(texts) > MOST_TEXTS or sum(map(len, [beside, *texts])) > MOST_CHARACTERS:
        raise Refusal(f"a request may have {MOST_TEXTS} texts and {MOST_CHARACTERS:,} characters", 413)
    return texts


def embeddings(model: "nn.pretrained.Embedder", name: str, body: Json) -> Json:
    texts, form = texts_in(body, "input"), body.get("encoding_format") or "float"
    if form not in ("float", "base64"):
        raise Refusal("'encoding_format' must be 'float' or 'base64'")
    if body.get("dimensions") not in (None, model.dim):
        raise Refusal(f"'dimensions' must be {model.dim} for this model")
    data, tokens = [], len(model.tokenize(texts).ids)
    for k, row in enumerate(model.embed(texts)):
        vector = row.tolist() if form == "float" else base64.b64encode(row.astype("<f4").tobytes()).decode()
        data.append({"object": "embedding", "index": k, "embedding": vector})
    return {
        "object": "list",
        "data": data,
        "model": name,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def rerank(model: "nn.pretrained.Classifier", name: str, body: Json) -> Json:
    query, best = body.get("query"), body.get("top_n")
    if not isinstance(query, str) or not (best is None or (type(best) is int and best >= 0)):
        raise Refusal("'query' must be a string, and 'top_n' a whole number if it is given")
    documents = texts_in(body, "documents", query)
    logits = model.logits([query] * len(documents), documents)[:, 0].astype(float)
    scores = np.exp(-np.logaddexp(0, -logits))
    order = np.argsort(-logits, kind="stable")[:best].tolist()
    return {"model": name, "results": [{"index": k, "relevance_score": scores[k]} for k in order]}


def entities(model: "nn.pretrained.Tagger", name: str, body: Json) -> Json:
    return {"model": name, "entities": model.entities(texts_in(body, "input"))}


def respond(task: Callable[[Json], Json], content: bytes) -> tuple[str, int]:
    """The text of the response, and its status."""
    try:
        try:
            body = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise Refusal(f"the request is not JSON: {error}") from None
        if not isinstance(body, dict):
            raise Refusal("the request must be a JSON object")
        return json.dumps(task(body)), 200
    except Refusal as refusal:
        return json.dumps({"error": {"message": refusal.message}}), refusal.status


def serve(tasks: dict[str, Callable[[Json], Json]], options: argparse.Namespace) -> None:
    import anyio
    import uvicorn
    from starlette.applications import Starlette
    from starlette.requests import Request
    from starlette.responses import Response
    from starlette.routing import Route

    workers = anyio.CapacityLimiter(options.threads)  # The models release the GIL, so threads are enough.

    async def handle(task: Callable[[Json], Json], request: Request) -> Response:
        text, status = await anyio.to_thread.run_sync(respond, task, await request.body(), limiter=workers)
        return Response(text, status, media_type="application/json")

    routes = [Route(path, functools.partial(handle, task), methods=["POST"]) for path, task in tasks.items()]
    app = Starlette(routes=routes, max_body_size=MOST_BYTES)
    uvicorn.run(
        app, host=options.host, port=options.port, limit_concurrency=MOST_CONNECTIONS, access_log=False
    )


def load(options: argparse.Namespace, store: storage.Store | None) -> dict[str, Callable[[Json], Json]]:
    """What answers at each path."""
    tasks = {}
    for path, task, kind, name in [
        ("/v1/embeddings", embeddings, nn.pretrained.Embedder, options.embedder),
        ("/v1/rerank", rerank, nn.pretrained.Classifier, options.reranker),
        ("/v1/entities", entities, nn.pretrained.Tagger, options.tagger),
    ]:
        if name:
            model = kind(name, store=store, precision=options.precision)
            if task is rerank and len(model.labels) != 1:
                raise ValueError(f"a reranker has one label, but {name} has {len(model.labels)}")
            model.progress = False
            tasks[path] = functools.partial(task, model, name)
            # No client should wait for the compiler.
            tasks[path]({"input": "a", "query": "a", "documents": "a"})
    return tasks


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "--embedder",
        default="sentence-transformers/all-MiniLM-L6-v2",
        help="'' for none (default: %(default)s)",
    )
    add("--reranker", help="as the others, a model on the hub or a folder (default: none)")
    add("--tagger", help="(default: none)")
    add(
        "--precision",
        choices=("float32", "bfloat16", "int8"),
        default="float32",
        help="(default: %(default)s)",
    )
    add("--store", metavar="DIR", help="keeps the word tables on disk (default: in memory)")
    add(
        "--threads",
        type=cli.count,
        default=os.cpu_count() or 1,
        help="requests at work (default: %(default)s)",
    )
    add("--host", default="127.0.0.1", help="(default: %(default)s)")
    add("--port", type=cli.whole, default=8000, help="0 takes a free one (default: %(default)s)")
    options = parser.parse_args()
    if options.port > 65535:
        parser.error("--port must be at most 65535")
    with storage.Store(options.store) if options.store else contextlib.nullcontext() as store:
        try:
            serve(load(options, store), options)
        except ModuleNotFoundError as error:
            parser.error(f'{error}; install it with: pip install "threadgrad[examples]"')


if __name__ == "__main__":
    cli.run(main)
