"""A real llama-server on loopback, with a Llama-layout model converted from the hub.

python tests/llama.py HuggingFaceTB/SmolLM2-360M-Instruct --port 8080
"""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2

# Where `make llama` installs it.
HOME = Path(sys.prefix) / "llama"
PROGRAM = shutil.which("llama-server", path=f"{HOME / 'bin'}{os.pathsep}{os.environ['PATH']}")


def convert(repository):
    """The model as a GGUF file of 8-bit weights, made once. Those run three times as fast as 16."""
    target = HOME / f"{repository.rpartition('/')[2]}.gguf"
    if target.exists():
        return target
    import gguf
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    config, tokenizer, chat = (
        json.loads(Path(hf_hub_download(repository, f"{name}.json")).read_bytes())
        for name in ("config", "tokenizer", "tokenizer_config")
    )
    HOME.mkdir(exist_ok=True)
    draft = target.with_suffix(".part")
    writer = gguf.GGUFWriter(draft, "llama")
    _describe(writer, config)
    _add_tokenizer(writer, config, tokenizer, chat["chat_template"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head = config["hidden_size"] // config["num_attention_heads"]
    for name, weight in load_file(hf_hub_download(repository, "model.safetensors")).items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates a head's two halves, and llama.cpp its neighbouring pairs.
            weight = weight.unflatten(0, (-1, 2, head // 2)).transpose(1, 2).flatten(0, 2)
        kind = gguf.GGMLQuantizationType["Q8_0" if weight.ndim > 1 else "F32"]
        known = f"{names.get_name(name.removesuffix('.weight'))}.weight"
        writer.add_tensor(known, gguf.quantize(weight.float().numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return draft.rename(target)


def _describe(writer, config):
    for field, key in {
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "head_count": "num_attention_heads",
        "head_count_kv": "num_key_value_heads",
        "rope_freq_base": "rope_theta",
        "layer_norm_rms_eps": "rms_norm_eps",
        "bos_token_id": "bos_token_id",
        "eos_token_id": "eos_token_id",
    }.items():
        getattr(writer, f"add_{field}")(config[key])


def _add_tokenizer(writer, config, tokenizer, template):
    from gguf import TokenType

    pieces = {number: piece for piece, number in tokenizer["model"]["vocab"].items()}
    kinds = [TokenType.NORMAL] * config["vocab_size"]
    for added in tokenizer["added_tokens"]:
        kinds[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.NORMAL
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([pieces[number] for number in range(len(kinds))])
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(m) if isinstance(m, list) else m for m in merges])
    writer.add_add_bos_token(False)
    writer.add_chat_template(template)


@contextmanager
def serve(repository, *, port=0, context=1024):
    """Yields the base URL."""
    with socket.create_server(("127.0.0.1", port)) as free:
        port = free.getsockname()[1]
    command = [PROGRAM, "--model", convert(repository), "--host", "127.0.0.1", "--port", str(port)]
    command += ["--ctx-size", str(context), "--parallel", "1", "--cache-ram", "0", "--poll", "0"]
    command += ["--threads", str(min(4, os.cpu_count())), "--offline", "--no-ui", "--log-disable"]
    with subprocess.Popen(command) as process:
        try:
            while not _ready(port):
                if process.poll() is not None:
                    raise RuntimeError(f"llama-server exited with {process.returncode}")
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


def _ready(port):
    with suppress(httpx2.TransportError):
        return httpx2.get(f"http://127.0.0.1:{port}/health").is_success
    return False


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository")
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--context", type=int, default=2048)
    args = parser.parse_args()
    with serve(args.repository, port=args.port, context=args.context) as url:
        print(url, flush=True)
        with suppress(KeyboardInterrupt):
            while True:
                time.sleep(60)
