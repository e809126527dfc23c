"""Servers on loopback: bbt's own, and a stand-in for vLLM and SGLang."""

import asyncio
import io
import re
import subprocess
import sys
import threading
import time
from base64 import b64decode
from contextlib import contextmanager
from types import SimpleNamespace

import uvicorn

BBT = [sys.executable, "-m", "bbt"]


@contextmanager
def running(app, port=0):
    server = uvicorn.Server(uvicorn.Config(app, port=port, log_level="warning", lifespan="off"))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    while not server.started:
        assert thread.is_alive()
        time.sleep(0.01)
    try:
        yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def served(model, port=0, **settings):
    """bbt's server in this process, on a tiny model's architecture or a loaded backend."""
    from bbt_backends.hf.backend import LocalBackend
    from bbt_backends.server.app import build_app
    from bbt_backends.server.replica import Replica
    from bbt_backends.server.settings import Settings
    from tiny import build

    if isinstance(model, str):
        model = LocalBackend("tiny", *build(model), dtype="float32")
    settings, sizes = Settings(model="tiny", cache_mib=64, **settings), []
    replica = Replica(settings, model)
    app = build_app(replica, asyncio.run(replica.describe()), settings)

    async def noting(scope, receive, send):
        sizes.append(int(dict(scope["headers"]).get(b"content-length", 0)))
        await app(scope, receive, send)

    with running(noting, port) as url:
        yield SimpleNamespace(url=url, backend=model, sizes=sizes)


@contextmanager
def serve_command(*arguments):
    """The real command. Yields its process and address."""
    command = [*BBT, "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            while not (found := re.search(r"Serving .* at (\S+)/v1", said)):
                line = process.stderr.readline()
                assert line, said
                said += line
            threading.Thread(target=lambda: [*process.stderr], daemon=True).start()
            yield process, found[1]
        finally:
            process.terminate()
            process.wait(120)


@contextmanager
def standing_in(name, embeds="heeded"):
    """Decodes the requests of vLLM 0.36 and SGLang 1.0, and scores them with stock transformers.

    `embeds` may also be "refused", "ignored", or "foreign": unlike those of the checkpoint.
    """
    import torch
    import transformers
    from fastapi import FastAPI
    from fastapi.responses import JSONResponse

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    app, bodies, width = FastAPI(), [], model.config.hidden_size
    refusal = JSONResponse({"error": {"message": "You must set `--enable-prompt-embeds`"}}, 400)

    def embedded(ids):
        return model.get_input_embeddings()(torch.tensor(ids))

    def given(vectors):
        assert vectors.ndim == 2 and vectors.shape[1] == width
        return {"heeded": vectors, "ignored": vectors * 0 + 0.1, "foreign": vectors * -5}[embeds]

    @torch.inference_mode()
    def following(vectors):
        return model(inputs_embeds=vectors[None]).logits[0, -1].log_softmax(-1)

    def reply(body, inputs, outputs, **fields):
        bodies.append(body)
        usage = {"prompt_tokens": inputs, "completion_tokens": outputs}
        return {"model": str(name), "usage": usage, **fields}

    @app.get("/v1/models")
    async def models():
        return {"data": [{"id": str(name), "max_model_len": 128}]}

    @app.post("/v1/chat/completions")
    async def chat(body: dict):
        ids = tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True)[
            "input_ids"
        ]
        torch.manual_seed(body.get("seed", 0))
        options = {
            "do_sample": body.get("temperature", 1) > 0,
            "max_new_tokens": body["max_tokens"],
        }
        new = model.generate(torch.tensor([ids]), **options)[0, len(ids) :]
        message = {"content": tokenizer.decode(new)}
        return reply(
            body, len(ids), len(new), choices=[{"message": message, "finish_reason": "stop"}]
        )

    @app.post("/v1/completions")
    async def completions(body: dict):
        assert body["max_tokens"] == 1 and 0 < body["logprobs"] <= 20
        assert body["return_tokens_as_token_ids"] and len(body.get("logprob_token_ids", ())) <= 256
        if "prompt_embeds" in body and embeds == "refused":
            return refusal
        saved = (io.BytesIO(b64decode(one, validate=True)) for one in body.get("prompt_embeds", ()))
        prompts = [given(torch.load(one, weights_only=True)) for one in saved]
        prompts += map(embedded, body.get("prompt", ()))
        choices = []
        for index, logprobs in enumerate(map(following, prompts)):
            ids = body.get("logprob_token_ids") or logprobs.topk(body["logprobs"]).indices.tolist()
            listed = {f"token_id:{i}": float(logprobs[i]) for i in (int(logprobs.argmax()), *ids)}
            choices.append({"index": index, "logprobs": {"top_logprobs": [listed]}})
        return reply(body, sum(map(len, prompts)), len(prompts), choices=choices[::-1])

    @app.post("/v1/score")
    async def score(body: dict):
        query, scored = body["query"], []
        if "query_embed_overrides" in body and embeds == "refused":
            return refusal
        for item, labels in zip(body["items"], body["label_token_ids"], strict=True):
            assert labels and len(set(labels)) == len(labels)
            vectors = embedded(query + item).detach()
            if overrides := body.get("query_embed_overrides"):
                places = [i for i, t in enumerate(query) if t == body["embed_override_token_id"]]
                vectors[places] = given(torch.tensor(overrides))
            scored.append(following(vectors)[labels].tolist())
        inputs = sum(len(query + item) for item in body["items"])
        return reply(
            body, inputs, 0, token_logprobs=scored if body["return_token_logprobs"] else None
        )

    @app.post("/generate")
    async def generate(body: dict):
        assert body["return_logprob"] and body["sampling_params"]["temperature"] == 0
        values, ids = following(embedded(body["input_ids"])).topk(body["top_logprobs_num"])
        listed = [[value, i, None] for value, i in zip(values.tolist(), ids.tolist(), strict=True)]
        return {"text": "", "meta_info": {"output_top_logprobs": [listed]}}

    with running(app) as url:
        yield SimpleNamespace(url=url, bodies=bodies)
