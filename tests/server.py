"""A scripted OpenAI-compatible service on loopback, with the quirks that real ones have."""

import json
import math
import re
import socket
import sys
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from fakes import draw, label_chances, proposal
from writers import ITEM, reply_to

ROW = re.compile(r"row \d+ \d+ kind \d+")
PANGRAM = "The quick brown fox jumps over the"
FILLERS = [(f" w{i}", 1e-5 / (1 + i)) for i in range(120)]


def error(status, message, headers=None, **fields):
    return status, {"error": {"message": message, **fields}}, headers or {}


def pieces(text):
    """As in many tokenizers, a digit is a token of its own, even after a space."""
    return re.findall(r"\s?[A-Za-z]+|\s?[^\sA-Za-z\d]|\s|\d", text)


def _plain(content):
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def texts_of(body):
    if "messages" in body:
        return [_plain(message["content"]) for message in body["messages"]]
    if "questions" in body:
        return [body["questions"][0]["instructions"], body["input"]]
    return body["prompt"] if isinstance(body["prompt"], list) else [body["prompt"]]


@dataclass
class Server:
    """`fault(number, body)` may return (status, body, headers), or "drop", in place of a reply."""

    labels: tuple = ("bad", "good")
    quality: Any = lambda prompt: 0.7
    write: Any = proposal
    say: Any = lambda label, prompt: label  # the reply around the label
    fault: Any = lambda number, body: None
    most_top: int = 5
    logprobs: str = "real"  # or "ignored", "zeros", "unscored", "first", "rejected"
    prefill: str = "none"  # or "plain", "repeated", "continued"
    routes: tuple = ("chat/completions", "decisions")
    extras: tuple = ()  # fields beyond OpenAI's that it honours
    rejects: tuple = ()
    reasons: str = ""  # "optional" or "always"
    cache_writes: bool = False
    reports_usage: bool = True
    ignores_limit: bool = False
    context: int = 100_000
    jitter: bool = False
    delay: float = 0.0
    model: str = "scripted-1"
    fingerprint: str = "fp1"
    bodies: list = field(default_factory=list)
    answered: list = field(default_factory=list)
    keys: set = field(default_factory=set)
    tokens: int = 0
    in_flight: int = 0
    most_in_flight: int = 0

    def __enter__(self):
        self._lock, self._vocabulary = threading.Lock(), {}
        self._http = _Http(("127.0.0.1", 0), _Handler)
        self._http.script = self
        self.url = f"http://127.0.0.1:{self._http.server_port}/v1"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()

    def handle(self, path, body, key):
        with self._lock:
            self.bodies.append(body)
            self.keys.add(key)
            number, self.in_flight = len(self.bodies), self.in_flight + 1
            self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            time.sleep(self.delay)
            route = path.removeprefix("/v1/")
            return self.fault(number, body) or self._rejection(route, body) or self._ok(route, body)
        finally:
            with self._lock:
                self.in_flight -= 1

    def _rejection(self, route, body):
        if route not in self.routes and not (route == "/tokenize" and "ids" in self.extras):
            return error(404, "Not Found")
        reasoning = self._reasoning(body)
        known = {"ids": "logprob_token_ids", "thinking": "thinking"}
        strange = {"logprob_token_ids", "thinking", "chat_template_kwargs", "reasoning_effort"}
        strange |= set() if self.prefill == "continued" else {"continue_final_message"}
        strange -= {known.get(extra) for extra in self.extras}
        strange -= {"reasoning_effort"} if self.reasons == "optional" else set()
        for name in sorted(set(body) & (strange | set(self.rejects))):
            return error(400, f"Unrecognized request argument supplied: {name}")
        if self.reasons and "max_tokens" in body:
            message = "'max_tokens' is not supported. Use 'max_completion_tokens' instead."
            return error(400, message, param="max_tokens", code="unsupported_parameter")
        if body.get("logprobs") and (reasoning or self.logprobs == "rejected"):
            return error(400, "'logprobs' is not supported with this model.", param="logprobs")
        if reasoning and body.get("temperature", 1) != 1:
            message = "Only the default (1) value is supported."
            return error(400, message, param="temperature", code="unsupported_value")
        if body.get("top_logprobs", 0) > self.most_top:
            message = f"Invalid value: must be less than or equal to {self.most_top}."
            return error(400, message, param="top_logprobs")
        if "system" in self.rejects and body["messages"][0]["role"] == "system":
            return error(400, "System role not supported")
        if route != "/tokenize" and self._count(body) > self.context:
            return error(
                400, "exceeds the available context size", type="exceed_context_size_error"
            )
        return None

    def _reasoning(self, body):
        return bool(self.reasons) and body.get("reasoning_effort") != "none"

    def _count(self, body):
        return sum(4 + len(pieces(text)) for text in texts_of(body))

    def _ok(self, route, body):
        if route == "/tokenize":
            with self._lock:
                self.answered.append(body)
                known = self._vocabulary
                ids = [known.setdefault(p, len(known)) for p in pieces(body["prompt"])]
            return 200, {"tokens": ids}, {}
        if route == "decisions":
            reply, output = self._decide(body), 0
        elif body.get("echo") and "echo" in self.extras:
            reply, output = self._echo(body), 0
        else:
            reply, output = self._complete(body)
        count = self._count(body)
        with self._lock:
            self.answered.append(body)
            self.tokens += count + output
        names = ("input", "output") if route == "decisions" else ("prompt", "completion")
        usage = {f"{names[0]}_tokens": count, f"{names[1]}_tokens": output}
        if self.cache_writes:
            usage["prompt_tokens_details"] = {"cached_tokens": 2, "cache_write_tokens": 0}
        if self._reasoning(body):
            usage["completion_tokens_details"] = {"reasoning_tokens": min(40, output)}
        reply |= {"model": self.model, "system_fingerprint": self.fingerprint}
        return 200, reply | ({"usage": usage} if self.reports_usage else {}), {}

    def _chances(self, text):
        """Each label's probability for the last row in the text."""
        *_, row = ROW.finditer(text)
        prompt = text[: row.start()]
        key = (prompt, time.monotonic()) if self.jitter else prompt
        return label_chances(key, row[0], len(self.labels), self.quality(prompt)), prompt

    def _decide(self, body):
        values = [choice["value"] for choice in body["questions"][0]["choices"]]
        chances = dict.fromkeys(values, 1 / len(values))
        if ROW.search(body["input"]):
            chances = dict(
                zip(self.labels, self._chances("\n".join(texts_of(body)))[0], strict=True)
            )
        listed = [{"value": v, "probability": round(chances[v], 2)} for v in sorted(values)]
        best = max(values, key=chances.get)
        answer = {"type": "choice", "choice": best, "confidence": 0.5, "probabilities": listed}
        return {"answers": [answer]}

    def _echo(self, body):
        choices = []
        for index, prompt in enumerate(body["prompt"]):
            tokens = pieces(prompt)
            values = [None] + [-1.0] * (len(tokens) - 1)
            label = max((label for label in self.labels if prompt.endswith(label)), key=len)
            spelled = len(pieces(label))
            chance = self._chances(prompt)[0][self.labels.index(label)]
            values[-spelled:] = [0.0] * (spelled - 1) + [math.log(chance)]
            logprobs = {"tokens": tokens, "token_logprobs": values}
            choices.append({"index": index, "text": prompt, "logprobs": logprobs})
        return {"choices": choices[::-1]}

    def _replies(self, body, begun):
        """The replies that the model might write, with their probabilities."""
        text = "\n".join(texts_of(body)[: 1 if "prompt" in body else None])
        if PANGRAM in text:
            return {" lazy dog." if begun else f"{PANGRAM} lazy dog.": 0.9}
        if text.rstrip().endswith("Instruction:"):
            return {self.write(body.get("seed", draw(text))): 0.9}
        if ITEM.search(text):
            return {" " * begun + self.say(reply_to(text, self.quality(text)), text): 0.9}
        if not ROW.search(text):
            return {"yes" if "yes or no" in text else "A cat": 0.6, "no": 0.3}
        chances, prompt = self._chances(text)
        steered = "messages" in body and body["messages"][-1]["role"] == "assistant"
        prompt += "[begun]" if begun else "[steered]" * steered
        replies = {}
        for label, chance in zip(self.labels, chances, strict=True):
            reply = " " * begun + self.say(label, prompt)
            replies[reply] = replies.get(reply, 0) + chance
        return replies

    def _complete(self, body):
        chat = "messages" in body
        begun = chat and body["messages"][-1]["role"] == "assistant" and self.prefill != "none"
        begun = begun and (self.prefill != "continued" or "continue_final_message" in body)
        replies = {tuple(pieces(r)): p for r, p in self._replies(body, begun or not chat).items()}
        thinking = 40 * (
            self._reasoning(body) or ("thinking" in self.extras and "thinking" not in body)
        )
        limit = body.get("max_tokens", body.get("max_completion_tokens")) - thinking
        whole = max(replies, key=replies.get)
        written = whole if self.ignores_limit else whole[: max(0, limit)]
        steps = [self._step(body, replies, written[:i], token) for i, token in enumerate(written)]
        choice = {"finish_reason": "stop" if written == whole else "length", "logprobs": None}
        if body.get("logprobs") and self.logprobs != "ignored":
            steps = steps[:1] if self.logprobs == "first" else steps
            choice["logprobs"] = {"content": steps} if chat else _legacy(steps)
        text = "".join(written)
        if begun and self.prefill == "repeated":
            text = texts_of(body)[-1] + text
        choice |= {"message": {"role": "assistant", "content": text}} if chat else {"text": text}
        return {"choices": [choice]}, len(written) + min(thinking, thinking + limit)

    def _step(self, body, replies, start, token):
        going = {reply: p for reply, p in replies.items() if reply[: len(start)] == start}
        total, chances = sum(going.values()) / 0.98 if start else 1, dict(FILLERS)
        for reply, chance in going.items():
            following = reply[len(start)] if len(reply) > len(start) else "<|end|>"
            chances[following] = chances.get(following, 0) + chance / total
        count = body.get("top_logprobs", body.get("logprobs") or 0)
        listed = sorted(chances, key=chances.get, reverse=True)[: min(count, self.most_top)]
        if ids := body.get("logprob_token_ids"):
            names = {number: piece for piece, number in self._vocabulary.items()}
            listed = [names.get(number, f"t{number}") for number in ids]

        def entry(text):
            value = math.log(chances.get(text, 1e-9))
            value = {"zeros": 0.0, "unscored": -9999.0}.get(self.logprobs, value)
            return {"token": text, "logprob": value, "bytes": list(text.encode())}

        return entry(token) | {"top_logprobs": [entry(text) for text in listed]}


def _legacy(steps):
    return {
        "tokens": [step["token"] for step in steps],
        "token_logprobs": [step["logprob"] for step in steps],
        "top_logprobs": [{e["token"]: e["logprob"] for e in s["top_logprobs"]} for s in steps],
    }


class _Http(ThreadingHTTPServer):
    request_queue_size = 128
    block_on_close = False

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), OSError):  # a killed client
            super().handle_error(request, address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        content = self.rfile.read(int(self.headers["Content-Length"]))
        if not content.endswith(b"}"):
            return
        key = self.headers.get("Authorization")
        answer = self.server.script.handle(self.path, json.loads(content), key)
        if answer == "drop":
            self.close_connection = True
            self.connection.shutdown(socket.SHUT_RDWR)
            return
        status, body, headers = answer
        data = body if isinstance(body, bytes) or callable(body) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(10**6 if callable(data) else len(data)))
        self.end_headers()
        for part in data() if callable(data) else [data]:
            self.wfile.write(part)

    def log_message(self, *_):
        pass
