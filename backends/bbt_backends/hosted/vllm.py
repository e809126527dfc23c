"""`vllm:` scores through the completions route, with `logprob_token_ids` and `prompt_embeds`."""

import io
import struct
import zipfile
from base64 import b64encode
from typing import Any

from bbt.arrays import Floats
from bbt.errors import InputError
from bbt.service.remote import Call
from bbt_backends.hosted.tokens import Next, TokenBackend

_MOST_IDS, _MOST_PROMPTS = 256, 1024


class VllmBackend(TokenBackend):
    scheme, default_url, most_top = "vllm", "http://127.0.0.1:8000", 20

    def _check(self, asked: Next, *, soft: bool) -> None:
        if len(_ids(asked)) > _MOST_IDS or len(asked.wanted) > _MOST_PROMPTS:
            raise InputError(
                f"vLLM scores {_MOST_IDS} chosen tokens at most, and these labels take "
                f"{len(_ids(asked))}. Give shorter --label-words, or write openai:{self.model}."
            )

    def _call(self, asked: Next) -> Call:
        body: dict[str, Any] = {"model": self.model, "max_tokens": 1, "temperature": 0}
        body |= {"logprobs": asked.top or 1, "return_tokens_as_token_ids": True}
        body |= {} if asked.top else {"logprob_token_ids": _ids(asked)}
        if not (soft := asked.soft):
            return Call("completions", body | {"prompt": [*map(list, asked.wanted)]}, asked.most)
        # The route takes a whole prompt's embeddings, or none.
        prompts, start = [self._embeddings[list(ids)] for ids in asked.wanted], soft.placement.after
        for prompt in prompts:
            prompt[start : start + soft.placement.positions] += soft.offsets[0]
        embeds = [b64encode(as_torch_saves(prompt)).decode() for prompt in prompts]
        return Call("completions", body | {"prompt_embeds": embeds}, asked.most)

    def _scored(self, call: Call, body: dict[str, Any]) -> list[list[tuple[int, float]]] | None:
        if not call.body.get("return_tokens_as_token_ids"):
            return None
        choices = sorted(body["choices"], key=lambda choice: choice["index"])
        if len(choices) != call.most.output_tokens:
            raise ValueError("it did not score every prompt")
        lists = (choice["logprobs"]["top_logprobs"][0] for choice in choices)
        return [
            [(int(k.removeprefix("token_id:")), float(v)) for k, v in own.items()] for own in lists
        ]


def _ids(asked: Next) -> list[int]:
    return sorted({token for tokens in asked.wanted.values() for token in tokens})


def as_torch_saves(matrix: Floats) -> bytes:
    """vLLM takes no other format. The pickle is only written here, and holds the shape alone."""
    rows, width = matrix.shape

    def number(value: int) -> bytes:
        return b"J" + struct.pack("<i", value)

    def text(value: str) -> bytes:
        return b"X" + struct.pack("<I", len(value)) + value.encode()

    storage = [
        text("storage"),
        b"ctorch\nFloatStorage\n",
        text("0"),
        text("cpu"),
        number(matrix.size),
    ]
    # _rebuild_tensor_v2(storage, offset, shape, strides, requires_grad, hooks)
    program = [
        *(b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\n((", *storage, b"tQ", number(0)),
        *(number(rows), number(width), b"\x86", number(width), number(1), b"\x86"),
        b"\x89ccollections\nOrderedDict\n)RtR.",
    ]
    entries = {"data.pkl": b"".join(program), "data/0": matrix.astype("<f4").tobytes()}
    with zipfile.ZipFile(saved := io.BytesIO(), "w") as archive:
        for name, data in (entries | {"byteorder": b"little", "version": b"3\n"}).items():
            # A ZipInfo has a fixed date, so that a request's bytes are the same on a resume.
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
    return saved.getvalue()
