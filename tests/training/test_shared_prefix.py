import json
import random

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support.one_dialog import DIALOG, TOOLS
from support.toy_gemma import small_gemma
from support.toy_granite import GRANITE

from fimi_banking.chat.messages import Message
from fimi_banking.chat.model import Decoding, Request, run_sync
from fimi_banking.files.inputs import InputError
from fimi_banking.training.generation import packed, sampling
from fimi_banking.training.generation.packed import PackedDecoder
from fimi_banking.training.generation.sampling import ModelSampler, PendingTurn, draw
from fimi_banking.training.generation.serial import SerialDecoder
from fimi_banking.training.local import LocalModel
from fimi_banking.training.models.checkpoints import load_checkpoint
from fimi_banking.training.models.templates import ChatFormat
from fimi_banking.training.models.toys import toy_model, toy_tokenizer

TOKENIZER = toy_tokenizer()
SLIDING = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = {
    "sliding_window": 16,
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": SLIDING["layer_types"] * 2,
    "global_head_dim": 32,
    "vocab_size_per_layer_input": len(TOKENIZER),
    "hidden_size_per_layer_input": 8,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LATENT = {"num_key_value_heads": 2, "qk_rope_head_dim": 16, "q_lora_rank": 8, "kv_lora_rank": 8}
MODELS = {
    "granite": ("granitemoehybrid", GRANITE, PackedDecoder),
    "wide llama": ("llama", {"hidden_size": 512, "intermediate_size": 128}, PackedDecoder),
    "shared keys": ("gemma4_text", GEMMA, PackedDecoder),
    "soft cap": ("gemma2", SLIDING | {"attn_logit_softcapping": 0.5}, PackedDecoder),
    "sinks": ("gpt_oss", SLIDING | EXPERTS, PackedDecoder),
    "window in the mask only": ("phimoe", EXPERTS | {"sliding_window": 16}, PackedDecoder),
    "latent keys": ("deepseek_v3", LATENT, PackedDecoder),
    "learnt positions": ("gpt2", {}, PackedDecoder),
    "own attention": ("bloom", {}, SerialDecoder),
    "recurrent": ("mamba", {}, SerialDecoder),
    "convolutions": ("lfm2", {"layer_types": ["conv", "full_attention"]}, SerialDecoder),
}


def lively(name):
    architecture, settings, _ = MODELS[name]
    spread = 0.3 * (32 / settings.get("hidden_size", 32)) ** 0.5
    return toy_model(TOKENIZER, architecture, initializer_range=spread, **settings)


def prompts():
    """Return dialogs under one policy with two sets of tools, two of them equal."""
    policy = "Confirm, then act. " * 4
    tools = ["Tools: block_card, get_cards. ", "Offered: open_fd, get_rates. "]
    words = ["Stop my card", "Rates?", "Stop my card", "Hello there", "Stop it"]
    return [TOKENIZER.encode(f"{policy}{tools[n % 2]}Begin: {x}") for n, x in enumerate(words)]


def play(sampler, openings, turns=2):
    """Return every turn of dialogs whose replies differ in length, so that turns overlap."""
    for number, ids in enumerate(openings):
        sampler.add(PendingTurn(str(number), ids[:], 3 + number, random.Random(0)))
    finished = []
    while len(finished) < turns * len(openings):
        for job in sampler.step():
            finished.append(job)
            if sum(other.key == job.key for other in finished) < turns:
                ids = job.ids + TOKENIZER.encode("Yes, go on" * int(job.key))
                sampler.add(PendingTurn(job.key, ids, 4, random.Random(0)))
    return finished


def assert_equal_to_generate(model, jobs):
    for job in jobs:
        count = len(job.logprobs)
        expected = model.generate(
            input_ids=torch.tensor([job.ids[:-count]]),
            attention_mask=torch.ones(1, len(job.ids) - count, dtype=torch.long),
            max_new_tokens=count,
            eos_token_id=-1,
            return_dict_in_generate=True,
            output_logits=True,
        )
        assert job.ids == expected.sequences[0].tolist()
        logprobs = torch.cat(expected.logits).log_softmax(-1).amax(-1)
        assert job.logprobs == pytest.approx(logprobs.tolist(), abs=2e-4)


def count_tokens(model):
    counts = []
    embedding = model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, given, __: counts.append(given[0].numel()))
    return counts


@pytest.mark.parametrize("name", MODELS)
def test_tokens_and_log_probabilities_are_equal_with_and_without_a_shared_prefix(name, monkeypatch):
    monkeypatch.setattr(packed, "_PASS_TOKENS", 50)
    model = lively(name)
    sampler, read = ModelSampler(model, Decoding(0.0), ()), count_tokens(model)
    assert type(sampler.decoder) is MODELS[name][2]
    shared = play(sampler, prompts())
    unshared = sum({job.key: len(job.ids) for job in shared}.values())
    assert sum(read) < unshared - 2 * len("Confirm, then act. " * 4)
    for job in shared[-1:]:
        count = len(job.logprobs)
        alone = PendingTurn("alone", job.ids[:-count], count, random.Random(0))
        sampler.clear()
        sampler.add(alone)
        while not sampler.step():
            pass
        assert alone.ids == job.ids
        assert alone.logprobs == pytest.approx(job.logprobs, abs=2e-4)
    assert_equal_to_generate(model, shared)


def test_a_multimodal_gemma_is_batched():
    model = small_gemma().eval()
    sampler = ModelSampler(model, Decoding(0.0), ())
    assert type(sampler.decoder) is PackedDecoder
    assert_equal_to_generate(model, play(sampler, prompts()[:3]))


def test_half_precision_is_batched_and_stays_close():
    model = lively("shared keys").to(torch.bfloat16)
    sampler = ModelSampler(model, Decoding(0.0), ())
    assert type(sampler.decoder) is PackedDecoder
    for job in play(sampler, prompts()[:3]):
        assert job.logprobs == pytest.approx(own_logprobs(model, job), abs=0.3)


def test_tokens_that_meet_outside_attention_are_found_by_trial():
    model = lively("granite")
    mlp = model.model.layers[0].shared_mlp
    mlp.register_forward_hook(lambda _, __, output: output.cumsum(1))
    assert not PackedDecoder.supports(model)


def test_the_prefix_outlives_its_batch_and_a_turn_reads_only_what_is_new():
    model = lively("granite")
    read, sampler = count_tokens(model), ModelSampler(model, Decoding(0.0), ())
    first, _, _, _, last = prompts()
    play(sampler, [first], turns=1)
    sampler.release("0")
    read.clear()
    play(sampler, [last])
    assert read == [len("it"), *[1] * 6]


@pytest.mark.parametrize("cache_bytes", [1, 100_000, 200_000])
def test_a_small_cache_changes_no_result(cache_bytes):
    model = lively("granite")
    sampler = ModelSampler(model, Decoding(0.0), (), cache_bytes)
    for _ in range(2):
        jobs = play(sampler, prompts())
        for job in jobs:
            sampler.release(job.key)
        assert sampler.decoder.held_bytes == 0
    assert_equal_to_generate(model, jobs)


def activated(name, invocation="Begin:"):
    tokens = TOKENIZER.encode(invocation)
    settings = {"task_type": "CAUSAL_LM", "target_modules": "all-linear"}
    config = LoraConfig(alora_invocation_tokens=tokens, init_lora_weights=False, **settings)
    torch.manual_seed(0)
    return get_peft_model(lively(name), config).eval()


def own_logprobs(model, job):
    ids, count = torch.tensor([job.ids]), len(job.logprobs)
    logprobs = model(input_ids=ids).logits[0, -count - 1 : -1].log_softmax(-1)
    return logprobs.gather(1, ids[0, -count:, None])[:, 0].tolist()


@pytest.mark.parametrize("name", ["granite", "wide llama", "convolutions"])
@pytest.mark.parametrize("invocation", ["Begin:", "Confirm, then", "go on", "never said"])
def test_an_activated_adapter_applies_as_in_peft(name, invocation):
    model = activated(name, invocation)
    for given in (model, model.get_base_model()):
        for job in play(ModelSampler(given, Decoding(0.0), ()), prompts()[:3]):
            assert job.logprobs == pytest.approx(own_logprobs(model, job), abs=2e-4)


def test_a_folder_with_an_activated_adapter_loads_and_is_hashed(tmp_path):
    lively("granite").save_pretrained(tmp_path / "base")
    model, folder = activated("granite"), tmp_path / "adapter"
    model.peft_config["default"].base_model_name_or_path = str(tmp_path / "base")
    model.save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    greedy, request = Decoding(0.0, max_tokens=8), Request([Message("user", "Begin: hello")])
    locals_ = [
        LocalModel.load(folder, greedy),
        LocalModel(model, TOKENIZER, greedy),
        LocalModel(model.get_base_model(), TOKENIZER, greedy),
        LocalModel(lively("granite"), TOKENIZER, greedy),
    ]
    replies = [run_sync(local.complete(request)) for local in locals_]
    hashes = [local.describe()["weights"] for local in locals_]
    for results in (replies, hashes):
        assert results[0] == results[1] == results[2] != results[3]
    ids = torch.tensor(prompts()[:1])
    torch.testing.assert_close(load_checkpoint(folder)[0](ids).logits, model(ids).logits)
    settings = json.loads((folder / "adapter_config.json").read_text())
    settings["alora_invocation_tokens"].pop()
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    assert LocalModel.load(folder).describe()["weights"] not in hashes
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(InputError, match=r"adapter: cannot be loaded.*base: not a model folder"):
        LocalModel.load(folder)


def test_calls_in_hermes_tags_are_read_without_a_response_template():
    tokenizer = toy_tokenizer()
    tokenizer.chat_template += "{# not a template that TRL knows #}"
    template = ChatFormat(tokenizer)
    assert tokenizer.response_template is None
    after = template.prompt(DIALOG[:2], TOOLS).text
    for said in (message for message in DIALOG if message.role == "assistant"):
        read, fault = template.parse(template.turn(said).ids, TOOLS, after=after)
        assert (read.content, fault) == (said.content, None)
        calls = [[(c.name, c.parsed()) for c in each.tool_calls] for each in (read, said)]
        assert calls[0] == calls[1]


@pytest.mark.parametrize("spread", [1, 3, 8])
def test_top_p_over_a_large_vocabulary_equals_a_full_sort(spread, monkeypatch):
    logits = torch.randn(4, 40_000, generator=torch.Generator().manual_seed(0)) * spread
    given = logits, [0.0, 0.3, 0.6, 0.99], Decoding(1.0, 0.9)
    quick = draw(*given)
    monkeypatch.setattr(sampling, "_LARGE_VOCABULARY", 1 << 30)
    torch.testing.assert_close(quick, draw(*given))
