import asyncio
import random
from collections import Counter

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support.one_dialog import DIALOG, TOOLS

from fimi_banking.chat.messages import Message, to_json
from fimi_banking.chat.model import Decoding, Request, run_sync
from fimi_banking.files.inputs import InputError
from fimi_banking.training.generation.paged import PagedDecoder
from fimi_banking.training.generation.sampling import ModelSampler, PendingTurn, draw
from fimi_banking.training.local import LocalModel, Trace
from fimi_banking.training.models.toys import toy_model, toy_tokenizer

TOKENIZER = toy_tokenizer()
GREEDY = Decoding(0.0, max_tokens=6)
GEMMA = {
    "sliding_window": 16,
    "layer_types": ["sliding_attention", "full_attention"],
    "global_head_dim": 16,
    "vocab_size_per_layer_input": len(TOKENIZER),
    "hidden_size_per_layer_input": 8,
}


def lively(architecture="llama", **settings):
    """Return a model whose weights are large enough for the context to decide each token."""
    return toy_model(TOKENIZER, architecture, initializer_range=0.4, **settings)


async def converse(local, number, turns=3):
    messages = [
        Message("system", "Confirm, then act. " * 8),
        Message("user", "Hi" + "!" * 23 * number),
    ]
    for turn in range(turns):
        request = Request(messages, seed=100 * number + turn, conversation=str(number))
        reply = await local.complete(request)
        messages = [*messages, reply.message, Message("user", f"Card {number}" * (turn + 1))]
    local.release(str(number))
    return local.traces.get(str(number))


def traces(local, numbers):
    async def together():
        return await asyncio.gather(*(converse(local, number) for number in numbers))

    return run_sync(together())


@pytest.mark.parametrize(
    ("architecture", "settings", "paged"),
    [
        ("llama", {"num_attention_heads": 4, "num_key_value_heads": 2}, True),
        ("llama", {"num_key_value_heads": 2, "attention_bias": True}, True),
        ("qwen2", {}, True),
        ("qwen3", {}, True),
        ("mistral", {"sliding_window": None}, True),
        ("mistral", {"sliding_window": 16}, False),
        ("gemma4_text", GEMMA, False),
        ("gpt2", {}, False),
    ],
)
def test_greedy_turns_equal_those_of_generate(architecture, settings, paged):
    model = lively(architecture, **settings)
    assert PagedDecoder.supports(model) == paged
    local = LocalModel(model, TOKENIZER, GREEDY, keep_traces=True)
    for trace in traces(local, range(3)):
        starts = [at for at in range(1, len(trace.ids)) if trace.mask[at] > trace.mask[at - 1]]
        assert len(starts) == 3
        for start in starts:
            prompt, stops = torch.tensor([trace.ids[:start]]), list(local.format.stop_ids)
            (expected,) = model.generate(prompt, max_new_tokens=6, eos_token_id=stops).tolist()
            assert trace.ids[: len(expected)] == expected


@pytest.mark.parametrize("adapter", [False, True])
def test_pitfall_7_logged_probabilities_are_the_models_own_for_the_kept_ids(adapter):
    model = lively()
    if adapter:
        get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    local = LocalModel(model, TOKENIZER, Decoding(0.8, max_tokens=30), keep_traces=True)
    for trace in traces(local, range(3)):
        ids, mask = torch.tensor(trace.ids), torch.tensor(trace.mask)
        logprobs = (model(ids[None]).logits[0, :-1] / 0.8).log_softmax(-1).gather(1, ids[1:, None])
        expected = logprobs[:, 0] * mask[1:]
        torch.testing.assert_close(torch.tensor(trace.logprobs[1:]), expected, atol=2e-3, rtol=0)


class Dictation:
    """A sampler that gives each turn prepared ids."""

    def __init__(self, *turns):
        self.turns, self.inputs = list(turns), []

    def add(self, job):
        self.job = job
        self.inputs.append(list(job.ids))

    def step(self):
        turn = self.turns.pop(0)
        self.job.ids += turn
        self.job.logprobs += [-1.0] * len(turn)
        return [self.job]


@pytest.mark.parametrize(
    ("template", "opening", "end"),
    [
        ("qwen2_5", "", "<|im_end|>"),
        ("qwen3", "<think>\nHm.\n</think>\n\n", "<|im_end|>"),
        ("gemma4", "<|channel>thought\nHm.\n<channel|>", "<turn|>"),
    ],
)
def test_pitfall_7_sampled_ids_are_never_tokenised_again(template, opening, end):
    tokenizer = toy_tokenizer(template)
    spelt = tokenizer.encode(opening + "No fe") + tokenizer.encode("e. " + end)
    assert tokenizer.encode(tokenizer.decode(spelt)) != spelt
    sampler = Dictation(spelt, spelt)
    local = LocalModel(toy_model(tokenizer), tokenizer, sampler=sampler)
    reply = run_sync(local.complete(Request(DIALOG[:2], TOOLS, conversation="fee")))
    assert (reply.message.content, reply.fault) == ("No fee.", None)
    later = [*DIALOG[:2], reply.message, Message("user", "Sure?")]
    run_sync(local.complete(Request(later, TOOLS, conversation="fee")))
    first, second = sampler.inputs
    assert second[: len(first) + len(spelt)] == first + spelt
    trace = local.traces["fee"]
    assert [token for token, own in zip(trace.ids, trace.mask, strict=True) if own] == spelt * 2


def test_pitfall_7_a_trace_refuses_input_that_does_not_extend_it():
    trace = Trace([1, 2], [0, 1], [0.0, -1.0])
    with pytest.raises(AssertionError, match="does not extend"):
        trace.append(PendingTurn("fee", [1, 3, 4, 5], 1, random.Random(), [-1.0]))
    with pytest.raises(AssertionError, match="differ in length"):
        trace.append(PendingTurn("fee", [1, 2, 4], 2, random.Random(), [-1.0, -1.0]))


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_samples_depend_on_neither_company_nor_cache_size(architecture):
    model, decoding = lively(architecture), Decoding(1.0, 0.9, max_tokens=8)

    def sampled(numbers, cache_bytes):
        local = LocalModel(model, TOKENIZER, decoding)
        sampler = ModelSampler(model, decoding, local.format.stop_ids, cache_bytes)
        local = LocalModel(model, TOKENIZER, decoding, keep_traces=True, sampler=sampler)
        return [trace.ids for trace in traces(local, numbers)]

    alone = [sampled([number], 1 << 30)[0] for number in range(4)]
    assert sampled(range(4), 1 << 30) == sampled(range(4), 1) == alone


def test_recycled_pages_do_not_leak_between_conversations():
    model = lively()
    shared = LocalModel(model, TOKENIZER, GREEDY)
    randomness = random.Random(0)
    for _ in range(25):
        text = "".join(randomness.choice("ab") * 50 for _ in range(randomness.randint(1, 5)))
        request = Request([Message("user", text)])
        fresh = LocalModel(model, shared.format, GREEDY)
        assert run_sync(shared.complete(request)) == run_sync(fresh.complete(request))
    assert shared._sampler.decoder.held_bytes == 0
    assert not shared.traces


def test_teacher_forced_requests_may_share_a_key_in_turn_or_at_once():
    local = LocalModel(lively(), TOKENIZER, GREEDY)
    histories = [DIALOG[:end] for end in (2, 4, 6, 9, 2)]
    expected = [run_sync(local.complete(Request(history, TOOLS))) for history in histories]
    keyed = [Request(history, TOOLS, conversation="replay") for history in histories]

    async def at_once():
        return await asyncio.gather(*map(local.complete, keyed))

    assert [run_sync(local.complete(request)) for request in keyed] == expected
    assert run_sync(at_once()) == expected


def test_draws_follow_the_distribution():
    logits = torch.tensor([[0.0, 0.5, 0.3, 0.2]] * 1000).log()
    grid = [step / 1000 for step in range(1000)]
    for decoding, expected in [
        (Decoding(1.0), {1: 500, 2: 300, 3: 200}),
        (Decoding(0.5), {1: 658, 2: 237, 3: 105}),
        (Decoding(1.0, top_p=0.7), {1: 625, 2: 375}),
        (Decoding(1.0, top_p=0.0), {1: 1000}),
    ]:
        assert Counter(draw(logits, grid, decoding)[0].tolist()) == pytest.approx(expected, abs=2)


@pytest.mark.parametrize(
    ("room", "fault", "sampled"),
    [(0, "context_overflow", 0), (3, "context_overflow", 3), (6, "truncated", 6)],
)
def test_running_out_of_context_is_a_fault(room, fault, sampled):
    model, request = lively(), Request(DIALOG[:2])
    given = len(LocalModel(model, TOKENIZER).format.prompt(request.messages).ids)
    reply = run_sync(
        LocalModel(model, TOKENIZER, GREEDY, max_length=given + room).complete(request)
    )
    assert (reply.fault, reply.usage) == (fault, (given, sampled))


def test_a_cancelled_request_or_a_failed_pass_leaves_the_model_usable():
    model = lively()
    local, request = LocalModel(model, TOKENIZER, GREEDY), Request(DIALOG[:2], conversation="a")
    expected = run_sync(local.complete(request))

    async def cancel_one():
        doomed = asyncio.create_task(local.complete(Request(DIALOG[:4], conversation="b")))
        asyncio.get_running_loop().call_soon(doomed.cancel)
        return await local.complete(request)

    assert run_sync(cancel_one()) == expected

    def fail(*_):
        raise MemoryError

    hook = model.lm_head.register_forward_hook(fail)
    with pytest.raises(MemoryError):
        run_sync(local.complete(request))
    hook.remove()
    assert run_sync(local.complete(request)) == expected


def test_describe_follows_the_weights_and_holds_no_path(tmp_path):
    model = lively()
    model.save_pretrained(tmp_path / "base")
    TOKENIZER.save_pretrained(tmp_path / "base")
    description = LocalModel.load(tmp_path / "base").describe()
    assert description["model"] == "base" and str(tmp_path) not in to_json(description)
    assert description["weights"] == LocalModel(model, TOKENIZER).describe()["weights"]
    model.lm_head.weight.data[0, 0] += 1e-3
    assert description["weights"] != LocalModel(model, TOKENIZER).describe()["weights"]
    (tmp_path / "base" / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(InputError, match="cannot be loaded"):
        LocalModel.load(tmp_path / "base")
    with pytest.raises(InputError, match="not a model folder"):
        LocalModel.load(str(tmp_path / "absent"))
