"""`bbt serve` and the `bbt:` backend."""

import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx2
import numpy as np
import pytest
import safetensors.numpy

import bbt
from bbt.prompts.soft import Population
from bbt.runs.models import Models
from bbt.service.budget import Caps
from bbt.service.gateway import open_gateway
from bbt.service.ledger import Ledger
from bbt.service.protocol import Capability, ScoreRequest
from bbt.service.throttle import Throttle
from bbt.storage import digest
from bbt_backends.server import wire
from fakes import TEMPLATE, make_rows
from serving import serve_command, served
from test_engine import PHRASES, TEXTS, WORDS, population, render

BODY = {
    "frames": [{"before": ["", " It was "], "after": ["."]}],
    "rows": [{"fields": ["Fine."]}],
    "answers": ["bad", "good"],
}


def client(url, **options):
    backend = bbt.open_backend("bbt:tiny", base_url=url, **options)
    return (
        Models(backend)
        .probed({"model": ScoreRequest(render(TEXTS), WORDS)}, Ledger(Caps()), Throttle())
        .model
    )


def scores(backend, request):
    return open_gateway(backend).score([request])[0]


def post(server, body=BODY, route="/v1/bbt/score", **options):
    return httpx2.post(server.url + route, json=body, timeout=60, **options)


def holding(backend):
    """Makes the model wait for the event that is returned. Also returns its runs' sizes."""
    run, release, sizes = backend.run, threading.Event(), []

    def held(passes, *others):
        sizes.append(len(passes))
        assert release.wait(60)
        return run(passes, *others)

    backend.run = held
    return release, sizes


def wait_for_queue(url, length):
    while f"bbt_queue {length}.0" not in httpx2.get(f"{url}/metrics").text:
        time.sleep(0.01)


@pytest.fixture(scope="module")
def masked():
    with served("roberta") as server:
        yield server


@pytest.mark.parametrize("architecture", ["roberta", "qwen2", "t5"])
def test_scores_are_those_of_the_model_in_this_process_under_any_limits(architecture):
    with served(architecture, max_rows=2, max_request_tokens=700) as server:
        remote, local = client(server.url), server.backend
        deep = population(local.facts, members=9)
        for soft in (None, Population(deep.base), deep):
            request = ScoreRequest(render(TEXTS), PHRASES, soft)
            gateway = open_gateway(remote)
            assert gateway.score([request])[0] == pytest.approx(local.score(request), abs=1e-4)
            assert gateway.ledger.spent == local.measure(request).usage(request.members)


@pytest.mark.parametrize("method", ["soft", "bbtv2", "auto"])
def test_a_search_over_http_finds_the_same_prompt(method, masked, tmp_path):
    settings = {"soft": {"dimension": 20, "patience": 1}, "bbtv2": {"dimension": 20, "calls": 40}}
    options = {"template": TEMPLATE, "method": method, "settings": settings, "shots": 4}
    options |= {"max_queries": 4000, "holdout": 0}
    found = []
    for name, model in (
        ("here", {"model": masked.backend}),
        ("there", {"model": "bbt:tiny", "base_url": masked.url}),
    ):
        result = bbt.optimize(make_rows(40), out=tmp_path / name, **model, **options)
        lines = bbt.load(tmp_path / name, **model).predict(make_rows(6, seed=1))
        found.append(([s.usage for s in result.stages], [p["probabilities"]["bad"] for p in lines]))
    assert found[0][0] == found[1][0] and found[0][1] == pytest.approx(found[1][1], abs=1e-3)


def test_a_candidate_costs_about_its_z_and_a_base_is_sent_once():
    with served("roberta") as server:
        remote, soft = client(server.url), population(server.backend.facts, members=100)
        request = ScoreRequest(render(TEXTS[:2]), WORDS, soft)
        expected = scores(remote, request)
        scores(remote, request)
        first, second = server.sizes[-2:]
        assert first - second > soft.base.offsets.nbytes and second < 100 * 6 * 4 * 1.4 + 800
    # A server that has restarted asks for the base again.
    with served("roberta", port=int(server.url.rpartition(":")[2])):
        assert scores(remote, request) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("architecture", ["roberta", "llama"])
def test_eight_clients_share_a_batch_and_get_the_scores_that_each_gets_alone(architecture):
    with served(architecture) as server, ThreadPoolExecutor(8) as pool:
        remote, soft = client(server.url), population(server.backend.facts)
        requests = [
            ScoreRequest(
                render([f"{i} {text}" for text in TEXTS[: 1 + i % 3]]),
                WORDS,
                soft if i > 5 else None,
            )
            for i in range(8)
        ]
        alone = [scores(remote, request) for request in requests]
        release, sizes = holding(server.backend)
        together = pool.map(lambda request: scores(remote, request), requests)
        wait_for_queue(server.url, 8)
        time.sleep(0.3)
        release.set()
        for own, expected in zip(together, alone, strict=True):
            assert own == pytest.approx(expected, abs=1e-4)
        assert len(sizes) <= 4


def tensor(array):
    return wire.to_text(safetensors.numpy.save({"array": array}))


def with_layer(data):
    soft = {"tokens": [5, 6], "layers": [digest(data)]}
    return {"soft": soft, "tensors": {digest(data): wire.to_text(data)}}


def with_points(points, **changes):
    seeded = {"seed": 0, "dimension": 4, "positions": 2, "scales": [1.0]}
    seeded["check"] = wire.Subspace(0, 4, 2, 32, (1.0,)).check
    return {
        "soft": {"tokens": [5, 6], "layers": [None], "subspace": seeded | changes, "points": points}
    }


ZEROS = np.zeros((2, 4), np.float32)
BAD = {
    "wrong shape": (with_layer(wire.pack(np.ones((3, 32)))), 422, "must be float32 (2, 32)"),
    "not finite": (with_layer(wire.pack(np.full((2, 32), np.inf))), 422, "NaN or infinity"),
    "overflowing": (with_layer(wire.pack(np.full((2, 32), 3e38))), 422, "too large"),
    "a pickle": (with_layer(b"\x80\x04K\x01."), 422, "not safetensors"),
    "wrong dtype": (with_points(tensor(ZEROS.astype(int))), 422, "int64"),
    "not base64": (with_points("?"), 422, "base64"),
    "many members": (with_points(tensor(np.zeros((1025, 4), "f4"))), 422, "up to 1024"),
    "other NumPy": (with_points(tensor(ZEROS), check=1), 422, "NumPy"),
    "deep subspace": (with_points(tensor(ZEROS), first_layer=1), 422, "lacks"),
    "false digest": ({"tensors": {"0" * 64: tensor(ZEROS)}}, 422, "digest"),
    "unseen layer": ({"soft": {"tokens": [5], "layers": ["0" * 64]}}, 409, "Send the tensor"),
    "unknown token": ({"soft": {"tokens": [10**6], "layers": [None]}}, 422, "not made for tiny"),
    "no such frame": ({"rows": [{"frame": 1, "fields": ["a"]}]}, 422, "frame"),
    "too few fields": ({"rows": [{"fields": []}]}, 422, "fields"),
    "same answers": ({"answers": ["bad", "bad"]}, 422, "cannot tell"),
    "many rows": ({"rows": BODY["rows"] * 1025}, 413, "1,024 rows"),
    "many characters": (
        {"frames": [{"instruction": "a " * 9000, "before": [""]}], "rows": [{"fields": []}] * 999},
        413,
        "characters",
    ),
    "many tokens": (
        with_points(tensor(np.zeros((1000, 4), "f4"))) | {"rows": BODY["rows"] * 200},
        413,
        "tokens",
    ),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_request_is_refused_with_its_cause(case, masked):
    changes, status, cause = BAD[case]
    response = post(masked, BODY | changes)
    assert response.status_code == status and cause in response.json()["error"]["message"]
    assert post(masked).status_code == 200


def test_bodies_that_are_too_large_or_not_json_are_refused():
    with served("roberta", max_body_mib=1) as server:
        url, json = f"{server.url}/v1/bbt/score", {"content-type": "application/json"}
        for content, status in (
            (b" " * (1 << 21), 413),
            (iter([b" " * (1 << 19)] * 3), 413),
            (b"{", 422),
            (b"[" * 100_000, 400),
            (b'{"answers": ["\\ud800"], "top": NaN}', 422),
        ):
            assert httpx2.post(url, content=content, headers=json).status_code == status


def test_a_full_queue_gives_429_and_the_client_waits():
    with served("roberta", max_queue=2) as server, ThreadPoolExecutor(3) as pool:
        remote = client(server.url)
        release, _ = holding(server.backend)
        waiting = [pool.submit(post, server) for _ in range(2)]
        wait_for_queue(server.url, 2)
        refused = post(server)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert httpx2.get(f"{server.url}/health").status_code == 200
        patient = pool.submit(scores, remote, ScoreRequest(render(TEXTS), WORDS))
        release.set()
        assert np.isfinite(patient.result()).all()
        assert [one.result().status_code for one in waiting] == [200, 200]


def test_a_long_list_of_bad_rows_gets_one_error(masked):
    for changes in ({"rows": [1] * 100_000}, {str(i): 1 for i in range(100_000)}):
        response = post(masked, BODY | changes)
        assert response.status_code == 422 and "rows.1" not in response.text
        assert "Extra inputs" not in response.text


def test_a_failing_request_harms_none_that_shared_its_batch():
    with served("roberta") as server, ThreadPoolExecutor(4) as pool:
        release, _ = holding(server.backend)
        run = server.backend.run

        def fragile(passes, *others):
            if any(len(one.ids) > 50 for one in passes):
                raise bbt.ServiceError("Out of memory")
            return run(passes, *others)

        server.backend.run, bodies = (
            fragile,
            [BODY] * 3 + [BODY | {"rows": [{"fields": ["so " * 60]}]}],
        )
        replies = []
        for count, body in enumerate(bodies[:3], 1):
            replies.append(pool.submit(post, server, body))
            wait_for_queue(server.url, count)
        replies.append(pool.submit(post, server, bodies[3]))
        time.sleep(0.3)
        release.set()
        assert [reply.result().status_code for reply in replies] == [200, 200, 200, 503]


def test_work_stops_when_its_client_hangs_up():
    with served("llama") as server:
        release, sizes = holding(server.backend)
        with pytest.raises(httpx2.ReadTimeout):
            body = {"prompt": "a", "max_tokens": 99}
            httpx2.post(f"{server.url}/v1/completions", json=body, timeout=0.5)
        wait_for_queue(server.url, 0)
        release.set()
        assert post(server).status_code == 200 and len(sizes) <= 2


def test_a_saved_prompt_follows_the_servers_limits_and_a_dry_run_sends_nothing(tmp_path):
    with served("roberta") as server:
        options = {"model": "bbt:tiny", "base_url": server.url, "method": "calibrate"}
        bbt.optimize(make_rows(24), out=tmp_path, **options)
    with served("roberta", port=int(server.url.rpartition(":")[2]), max_rows=5) as server:
        assert bbt.load(tmp_path).dry_run(make_rows(24)).rows == 24 and not server.sizes
        assert len(bbt.load(tmp_path).predict(make_rows(24))) == 24


def test_another_address_needs_a_key_and_the_key_is_checked(monkeypatch, masked):
    with pytest.raises(bbt.InputError, match="needs a key"):
        bbt.serve("unused", host="0.0.0.0")
    with pytest.raises(bbt.InputError, match="not set"):
        bbt.serve("unused", api_key_env="SERVER_KEY")
    assert post(masked, headers={"host": "rebound.test"}).status_code == 421
    monkeypatch.setenv("SERVER_KEY", "secret")
    with served("roberta", api_key_env="SERVER_KEY") as server:
        for route, status in (("health", 200), ("docs", 200), ("metrics", 401), ("v1/models", 401)):
            assert httpx2.get(f"{server.url}/{route}").status_code == status
        with pytest.raises(bbt.ServiceError, match="Check the key"):
            client(server.url)
        assert client(server.url, api_key_env="SERVER_KEY").facts.width == 32


def test_a_port_in_use_is_named_before_the_model_loads():
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(bbt.InputError, match="--port"),
    ):
        bbt.serve("unused", port=taken.getsockname()[1])


def test_metrics_count_requests_queries_and_tokens():
    with served("roberta") as server:
        (tokens,) = post(server).json()["tokens"]
        httpx2.get(f"{server.url}/strange")
        text = httpx2.get(f"{server.url}/metrics").text
    assert 'bbt_requests_total{route="/v1/bbt/score",status="200"} 1.0' in text
    assert f'bbt_tokens_total{{kind="input"}} {tokens}.0' in text and "strange" not in text


def test_a_server_that_ignores_soft_vectors_is_found_out():
    with served("roberta") as server:
        run = server.backend.run
        server.backend.run = lambda *job: run(*job)[[0] * len(job[1])]
        assert Capability.SOFT_INPUT not in client(server.url).facts.capabilities


def test_another_model_at_the_address_shows_in_its_replies():
    with served("roberta") as server:
        remote = client(server.url)
    ledger = Ledger(Caps())
    with served("bert", port=int(server.url.rpartition(":")[2])):
        gateway = open_gateway(remote, ledger)
        gateway.score([ScoreRequest(render(TEXTS), WORDS)])
        assert {model for model, _ in gateway.served} != {remote.facts.revision}


def test_a_dry_run_sends_nothing(tmp_path):
    plan = bbt.dry_run(make_rows(40), model="bbt:tiny", base_url="http://127.0.0.1:9", out=tmp_path)
    assert plan.stages and not plan.probed


def test_the_command_serves_a_client_without_torch_and_drains_on_sigterm(tiny_folder, tmp_path):
    code = f"""
import sys
import bbt
settings = {{"soft": {{"dimension": 10}}}}
bbt.optimize({make_rows(24)}, model="bbt:m", base_url=sys.argv[1], out={str(tmp_path)!r},
             method="soft", settings=settings, max_queries=400)
assert bbt.load({str(tmp_path)!r}).predict([{{"text": "a"}}])[0]["label"]
assert "torch" not in sys.modules and "transformers" not in sys.modules
"""
    with serve_command(tiny_folder) as (process, url), ThreadPoolExecutor(1) as pool:
        subprocess.run([sys.executable, "-c", code, url], check=True)
        assert str(tiny_folder.parent) not in httpx2.get(f"{url}/v1/bbt/info").text
        remote = client(url)
        request = ScoreRequest(render(TEXTS * 4), WORDS, population(remote.facts, members=300))
        remote.measure(request)
        pending = pool.submit(scores, remote, replace(request, relative=True))
        wait_for_queue(url, 1)
        process.send_signal(signal.SIGTERM)
        assert pending.result().shape == (300, 20, 2) and process.wait(60) == 0
