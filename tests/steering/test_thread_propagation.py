"""Threads and pools inside a block are steered, and other requests' threads are not."""

import asyncio
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.pool import ThreadPool

import httpx
import joblib
import pytest
import torch
import transformers as hf

from corrsteer.engine.batching import scale_arm
from corrsteer.models.sites import Site
from tests.packs import make_pack
from tests.tiny_models import (
    build_random_arm,
    build_tiny_model,
    build_tiny_tokenizer,
    generate_reference,
    register_reference_hooks,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ARM = build_random_arm([Site(0, "resid_pre"), Site(1)], strength=1.0)
PROMPT = [1, 30, 31, 32, 33, 30, 31]
TIMEOUT_SECONDS = 60


@pytest.fixture(scope="module")
def model():
    model = build_tiny_model()
    model.generation_config.eos_token_id = None
    return model


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    return make_pack(tmp_path_factory.mktemp("pack"), ARM)


@pytest.fixture(scope="module")
def expected(model):
    """The completion at each scale, from reference hooks."""
    completions = {
        s: generate_reference(model, PROMPT, 8, scale_arm(ARM, s))[0] for s in (0, 0.3, 1)
    }
    assert len(set(map(tuple, completions.values()))) == 3
    return completions


def generate_completion(model, **options):
    return model.generate(torch.tensor([PROMPT]), max_new_tokens=8, **options)[0, -8:].tolist()


def run_in_thread(function, argument):
    results = []
    thread = threading.Thread(target=lambda: results.append(function(argument)))
    thread.start()
    thread.join()
    return results[0]


def run_in_thread_subclass(function, argument):
    class Worker(threading.Thread):
        def run(self):
            self.result = function(argument)

    worker = Worker(daemon=True)
    worker.start()
    worker.join()
    return worker.result


def run_in_new_executor(function, argument):
    with ThreadPoolExecutor() as executor:
        return executor.submit(function, argument).result()


def run_in_new_thread_pool(function, argument):
    with ThreadPool(2) as pool:
        return pool.apply(function, [argument])


def run_in_nested_threads(function, argument):
    return run_in_thread(lambda _: run_in_new_executor(function, argument), None)


def run_in_default_executor(function, argument):
    async def await_result():
        return await asyncio.get_running_loop().run_in_executor(None, function, argument)

    return asyncio.run(await_result())


def run_with_to_thread(function, argument):
    return asyncio.run(asyncio.to_thread(function, argument))


def run_with_joblib(function, argument):
    """Tasks past `pre_dispatch` are submitted from the pool's callback thread."""
    parallel = joblib.Parallel(2, "threading", pre_dispatch=2)
    return parallel(joblib.delayed(function)(argument) for _ in range(5))[-1]


@pytest.mark.parametrize(
    "run",
    [
        run_in_thread,
        run_in_thread_subclass,
        run_in_new_executor,
        run_in_new_thread_pool,
        run_in_nested_threads,
        run_in_default_executor,
        run_with_to_thread,
        run_with_joblib,
    ],
)
def test_work_started_in_a_block_is_steered_after_a_warm_up_call(model, pack, expected, run):
    input_ids = torch.tensor([PROMPT])
    with register_reference_hooks(model, ARM):
        expected_logits = model(input_ids).logits
    with pack.steer(model):
        generate_completion(model)
        assert run(generate_completion, model) == expected[1]
        torch.testing.assert_close(run(model, input_ids).logits, expected_logits)


@pytest.mark.parametrize(
    ("pool_class", "submit"),
    [
        (ThreadPoolExecutor, lambda pool, model: pool.submit(generate_completion, model).result()),
        (ThreadPoolExecutor, lambda pool, model: next(pool.map(generate_completion, [model]))),
        (ThreadPool, lambda pool, model: pool.map(func=generate_completion, iterable=[model])[0]),
        (ThreadPool, lambda pool, model: pool.starmap(generate_completion, [[model]])[0]),
        (ThreadPool, lambda pool, model: next(pool.imap_unordered(generate_completion, [model]))),
    ],
    ids=["submit", "map", "ThreadPool.map", "starmap", "imap_unordered"],
)
def test_an_existing_pool_is_steered_only_inside_the_block(
    model, pack, expected, pool_class, submit
):
    with pool_class(1) as pool:
        assert submit(pool, model) == expected[0]
        with pack.steer(model):
            assert submit(pool, model) == expected[1]
        assert submit(pool, model) == expected[0]


@pytest.mark.parametrize(
    ("pool_class", "close"), [(ThreadPoolExecutor, "shutdown"), (ThreadPool, "terminate")]
)
def test_a_pool_started_in_a_block_does_not_steer_other_callers(
    model, pack, expected, pool_class, close
):
    pools = queue.Queue()

    def map_completion(pool):
        return next(iter(pool.map(generate_completion, [model])))

    with ThreadPoolExecutor(1) as other_request:
        other_completion = other_request.submit(
            lambda: map_completion(pools.get(timeout=TIMEOUT_SECONDS))
        )
        with pack.steer(model):
            pool = pool_class(1)
            assert map_completion(pool) == expected[1]
            pools.put(pool)
            assert other_completion.result() == expected[0]
    assert map_completion(pool) == expected[0]
    getattr(pool, close)()


def test_a_task_that_is_still_queued_when_the_block_exits_is_steered(model, pack, expected):
    block_exited = threading.Event()
    with ThreadPoolExecutor(1) as executor:
        executor.submit(block_exited.wait, TIMEOUT_SECONDS)
        with pack.steer(model):
            future = executor.submit(generate_completion, model)
        block_exited.set()
    assert future.result() == expected[1]
    assert "forward" not in vars(model.model.layers[0])


@pytest.mark.parametrize("run", [run_in_thread, run_in_new_executor])
@pytest.mark.parametrize("scale", [0, 0.3])
def test_a_threads_own_block_replaces_the_inherited_one(model, pack, expected, run, scale):
    def generate_in_own_block(_):
        with pack.steer(model, scale):
            inside = generate_completion(model)
        return inside, generate_completion(model)

    with pack.steer(model):
        assert run(generate_in_own_block, None) == (expected[scale], expected[1])


def test_a_stream_started_on_the_last_line_of_a_block_is_steered(model, pack, expected):
    tokenizer = build_tiny_tokenizer()
    streamer = hf.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=TIMEOUT_SECONDS)

    def stream_after_delay():
        time.sleep(0.05)
        generate_completion(model, streamer=streamer)

    thread = threading.Thread(target=stream_after_delay)
    with pack.steer(model):
        thread.start()
    assert "".join(streamer) == tokenizer.decode(expected[1])
    thread.join()


def test_a_thread_that_outlives_its_block_is_unsteered_with_a_warning(model, pack, expected):
    block_exited, completions = threading.Event(), []

    def generate_after_exit():
        block_exited.wait(TIMEOUT_SECONDS)
        completions.append(generate_completion(model))

    thread = threading.Thread(target=generate_after_exit, name="consumer")
    with pytest.warns(match="consumer outlives the block"), pack.steer(model):
        generate_completion(model)
        thread.start()
    block_exited.set()
    thread.join()
    assert completions == [expected[0]]


def test_a_threaded_servers_request_streams_unsteered_during_a_block(model, pack, expected):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            completion = generate_completion(
                model, streamer=hf.TextIteratorStreamer(build_tiny_tokenizer())
            )
            self.send_response(200)
            self.end_headers()
            self.wfile.write(str(completion).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, pack.steer(model):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        response = httpx.get(f"http://127.0.0.1:{server.server_port}", trust_env=False)
        server.shutdown()
        assert generate_completion(model) == expected[1]
    assert response.json() == expected[0]


def test_leaving_the_block_restores_the_standard_library(model, pack):
    classes = (threading.Thread, ThreadPoolExecutor, ThreadPool)
    before = [dict(vars(cls)) for cls in classes]
    with pack.steer(model):
        run_in_new_executor(generate_completion, model)
    assert [dict(vars(cls)) for cls in classes] == before
