"""Stand-ins for vLLM, backed by a real model, speaking the protocol that TRL's source defines.

TRL's `VLLMGeneration` and `VLLMClient` run unchanged, with one exception: weights travel by NCCL,
which needs CUDA, so `without_nccl` sends the same tensors over HTTP instead.
"""

import json
import queue
import random
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import safetensors.torch
from trl.generation import vllm_client, vllm_generation

from fimi_banking.chat.model import Decoding
from fimi_banking.training.generation.sampling import ModelSampler, PendingTurn
from fimi_banking.training.models.checkpoints import load_checkpoint, weights_hash


class Engine:
    """A copy of the model that is useless until it has been sent weights."""

    def __init__(self, checkpoint):
        self.model, _ = load_checkpoint(checkpoint)
        for weight in self.model.parameters():
            weight.data.zero_()
        self.versions, self.batches, self.seeds, self.busy = [], [], [], threading.Lock()
        self.configuration = {
            "model_config": {"logprobs_mode": "processed_logprobs"},
            "weight_transfer_config": {"backend": "nccl"},
        }

    def load_weights(self, named):
        for name, tensor in named:
            self.model.get_parameter(name).data.copy_(tensor)

    def reset_prefix_cache(self):
        self.versions.append(weights_hash(self.model))

    def sample(self, prompts, seeds, *, n, temperature, top_p, max_tokens, stop_token_ids, **_):
        assert n == 1 and prompts and all(type(token) is int for ids in prompts for token in ids)
        assert all(0 <= seed < 2**63 for seed in seeds)
        self.batches.append(len(prompts))
        self.seeds += seeds
        sampler = ModelSampler(self.model, Decoding(temperature, top_p), stop_token_ids)
        jobs = [
            PendingTurn(str(i), list(ids), max_tokens, random.Random(seed))
            for i, (ids, seed) in enumerate(zip(prompts, seeds, strict=True))
        ]
        for job in jobs:
            sampler.add(job)
        finished = 0
        while finished < len(jobs):
            finished += len(sampler.step())
        return [
            (ids, job.ids[len(ids) :], job.logprobs) for ids, job in zip(prompts, jobs, strict=True)
        ]


@contextmanager
def vllm_server(engine):
    """Serve `engine` on loopback, and yield the URL."""
    transfers = queue.Queue()

    def completions(body):
        assert body["return_token_ids"] and body["return_tokens_as_token_ids"]
        with engine.busy:  # vLLM gives a request's one seed to each of its prompts.
            turns = engine.sample(body["prompt"], [body["seed"]] * len(body["prompt"]), **body)
        choices = [
            {
                "prompt_token_ids": prompt,
                "token_ids": ids,
                "logprobs": {
                    "tokens": [f"token_id:{token}" for token in ids],
                    "token_logprobs": logprobs,
                    "top_logprobs": [None] * len(ids),
                },
            }
            for prompt, ids, logprobs in turns
        ]
        return {"choices": choices}

    def update_weights(body):
        tensors, announced = transfers.get(timeout=600), body["update_info"]
        assert [list(tensors[name].shape) for name in announced["names"]] == announced["shapes"]
        assert sorted(announced["names"]) == sorted(dict(engine.model.named_parameters()))
        engine.load_weights(tensors.items())

    routes = {
        "/health": lambda _: None,
        "/v1/models": lambda _: {"data": [{"id": "student"}]},
        "/server_info": lambda _: {"vllm_config": engine.configuration},
        "/v1/completions": completions,
        "/start_weight_update": lambda _: None,
        "/update_weights": update_weights,
        "/finish_weight_update": lambda _: None,
        "/reset_prefix_cache": lambda _: engine.reset_prefix_cache(),
        "/tensors": lambda data: transfers.put(safetensors.torch.load(data)),
    }

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            is_json = self.headers.get("Content-Type") == "application/json"
            try:
                route = routes[self.path.partition("?")[0]]
                status, reply = 200, route(json.loads(body) if is_json else body)
            except Exception as error:
                status, reply = 400, {"error": repr(error)}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply or {}).encode())

        do_GET = do_POST = answer  # noqa: N815

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def _available(min_version=None):
    return min_version is None


def without_nccl(patch):
    """Let TRL's server mode run on a CPU. `patch` is a `pytest.MonkeyPatch`."""
    clients = []

    def send(iterator, **_):
        data = safetensors.torch.save({name: tensor.contiguous() for name, tensor in iterator})
        clients[0]._post(f"{clients[0].base_url}/tensors", data=data)

    patch.setattr(vllm_generation, "is_vllm_available", _available)
    patch.setattr(vllm_client, "is_vllm_available", _available)
    patch.setattr(vllm_client, "_HAS_STATEFUL_TRAINER_ENGINE", True)
    patch.setattr(vllm_client, "packed_nccl_broadcast_producer", send, raising=False)
    patch.setattr(
        vllm_client.VLLMClient, "init_communicator", lambda self, device: clients.append(self)
    )


class SamplingParams(SimpleNamespace):
    def clone(self):
        return SamplingParams(**vars(self))


def colocate(patch, engine):
    """Put `engine` in the place of `vllm.LLM`."""

    def generate(prompts, sampling_params, use_tqdm):
        ids, seeds = [row["prompt_token_ids"] for row in prompts], [p.seed for p in sampling_params]
        turns = engine.sample(ids, seeds, **vars(sampling_params[0]))
        return [
            SimpleNamespace(prompt_token_ids=prompt, outputs=[output(ids, logprobs)])
            for prompt, ids, logprobs in turns
        ]

    def output(ids, logprobs):
        entries = [SimpleNamespace(logprob=value, rank=1) for value in logprobs]
        ranked = [{token: entry} for token, entry in zip(ids, entries, strict=True)]
        return SimpleNamespace(token_ids=ids, logprobs=ranked)

    llm = SimpleNamespace(model=engine)
    for name in ("model_runner", "driver_worker", "model_executor", "llm_engine"):
        llm = SimpleNamespace(**{name: llm})
    llm.generate, llm.reset_prefix_cache = generate, engine.reset_prefix_cache
    patch.setattr(vllm_generation, "is_vllm_available", _available)
    patch.setattr(vllm_generation, "LLM", lambda **_: llm, raising=False)
    patch.setattr(vllm_generation, "SamplingParams", SamplingParams, raising=False)
