"""Two replicas on a real Ray cluster on this machine."""

import os

import grpc
import psutil
import pytest

import bbt
from bbt_backends.server.settings import is_loopback
from fakes import TEMPLATE, make_rows
from serving import serve_command


def needs_token(port):
    with (
        grpc.insecure_channel(f"127.0.0.1:{port}") as channel,
        pytest.raises(grpc.RpcError) as caught,
    ):
        channel.unary_unary("/ray.serve.ASGIService/HandleRequest")(b"", timeout=20)
    return caught.value.code() == grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.skipif(os.cpu_count() < 2, reason="each replica needs a core")
def test_a_killed_replica_changes_nothing_but_the_time(tiny_folder, tmp_path):
    options = {"template": TEMPLATE, "method": "soft", "shots": 4, "max_queries": 1500}
    options |= {"settings": {"soft": {"dimension": 20}}, "holdout": make_rows(20, seed=1)}
    with serve_command(tiny_folder, "--replicas", 2, "--device", "cpu") as (process, url):
        family = psutil.Process(process.pid).children(recursive=True)
        replicas = [one for one in family if "ServeReplica" in " ".join(one.cmdline())]
        for member in family:
            for port in (s.laddr for s in member.net_connections() if s.status == "LISTEN"):
                if not is_loopback(port.ip.removeprefix("::ffff:")):
                    assert member in replicas and needs_token(port.port)
        assert len(replicas) == 2

        def kill(progress):
            if progress.queries > 300 and len(replicas) == 2:
                replicas.pop().kill()

        options |= {"model": "bbt:m", "base_url": url}
        calm = bbt.optimize(make_rows(40), out=tmp_path / "calm", **options)
        hurt = bbt.optimize(make_rows(40), out=tmp_path / "hurt", on_progress=kill, **options)
        with pytest.raises(bbt.InputError, match="refused the request: The prompt and its"):
            bbt.optimize(
                make_rows(40), out=tmp_path / "bad", **options, label_words={"bad": "so " * 150}
            )
        rows = make_rows(5, seed=2)
        there = bbt.load(tmp_path / "calm").predict(rows)
    assert len(replicas) == 1 and (hurt.usage, hurt.best) == (calm.usage, calm.best)
    assert len({(tmp_path / run / "prompt.json").read_text() for run in ("calm", "hurt")}) == 1
    here = bbt.load(tmp_path / "calm", model=f"hf:{tiny_folder}", dtype="float32").predict(rows)
    assert [p["label"] for p in here] == [p["label"] for p in there]
    assert process.returncode == 0 and not psutil.wait_procs(family, 30)[1]
