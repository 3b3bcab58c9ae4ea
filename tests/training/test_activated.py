"""An activated adapter trained through the tree is the one that PEFT would train."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support.toy_granite import GRANITE

import fimi_banking as fimi
from fimi_banking.chat.messages import Message
from fimi_banking.chat.model import Decoding, Request, run_sync
from fimi_banking.cli.main import main
from fimi_banking.files.inputs import InputError
from fimi_banking.pipeline.general import measure_general
from fimi_banking.pipeline.workspace import Workspace
from fimi_banking.settings.preferences import DpoRecipe
from fimi_banking.settings.profiles import load_profile
from fimi_banking.settings.recipes import SftRecipe
from fimi_banking.training.dpo import train_dpo
from fimi_banking.training.local import LocalModel
from fimi_banking.training.models.checkpoints import chat_format, load_checkpoint, weights_hash
from fimi_banking.training.models.opening import Opening, read_opening_once
from fimi_banking.training.models.toys import toy_model, toy_tokenizer
from fimi_banking.training.pairs import Pair
from fimi_banking.training.sft import train_sft

POLICY = Message("system", "Serve the customer who is logged in, and nobody else.")
DENSE_GRANITE = {"architecture": "granitemoehybrid", **GRANITE}
PAIRS = [
    Pair((POLICY, Message("user", asked)), Message("assistant", good), Message("assistant", bad))
    for asked, good, bad in [
        ("My brother's balance?", "I cannot say.", "It is 82."),
        ("My balance?", "It is 8200.", "I cannot say."),
    ]
]
ACTIVATED = {"lora_rank": 4, "lora_activated": True, "learning_rate": 1e-2, "warmup_steps": 0}
ACTIVATED |= {"precision": "float32", "activation_checkpointing": False, "batch_size": 2}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["fused", "as on a GPU"])
@pytest.mark.parametrize("settings", [{}, {"architecture": "qwen3"}, DENSE_GRANITE])
def test_scores_and_gradients_equal_those_of_peft(settings, dtype):
    tokenizer = toy_tokenizer()
    model = toy_model(tokenizer, initializer_range=0.2, intermediate_size=2048, **settings)
    template = chat_format(model, tokenizer)
    opening = Opening.of(template, [pair.prompt for pair in PAIRS], ())
    config = LoraConfig(
        task_type="CAUSAL_LM",
        target_modules="all-linear",
        init_lora_weights=False,
        alora_invocation_tokens=list(opening.invocation),
    )
    adapted = get_peft_model(model, config).to(dtype)
    dialogs = [(*pair.prompt, side) for pair in PAIRS for side in (pair.chosen, pair.rejected)]
    encoded = [torch.tensor(template.encode_dialog(dialog)).T for dialog in dialogs]
    ids, mask = torch.nn.utils.rnn.pad_sequence(encoded, True).permute(2, 0, 1).contiguous()
    weights = [each for each in adapted.parameters() if each.requires_grad]

    logprobs = adapted(input_ids=ids).logits[:, :-1].float().log_softmax(-1)
    expected = logprobs.gather(2, ids[:, 1:, None])[..., 0] * mask[:, 1:]
    gradients = torch.autograd.grad(expected.sum(), weights)
    read_opening_once(model, opening)
    labels = ids.masked_fill(mask == 0, -100)
    actual = adapted(input_ids=ids, labels=labels, fused_lm_head=True).log_probs

    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    ours = torch.autograd.grad(actual.sum(), weights)
    torch.testing.assert_close(ours, gradients, atol=1e-3, rtol=1e-3)


@pytest.fixture
def published(tmp_path):
    tokenizer = toy_tokenizer()
    toy_model(tokenizer, initializer_range=0.2, **DENSE_GRANITE).save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def test_dpo_saves_an_adapter_that_scores_as_it_did_in_training(published, tmp_path):
    model, tokenizer = load_checkpoint(published)
    before = weights_hash(model)
    recipe = DpoRecipe(steps=24, schedule="linear", supervised_weight=1, **ACTIVATED)
    log = train_dpo(model, tokenizer, PAIRS, recipe, tmp_path / "dpo").log

    assert log[0]["margin"] == pytest.approx(0, abs=1e-5)
    assert log[-1]["margin"] > 0.5
    assert weights_hash(model) == before
    assert not (tmp_path / "dpo" / "model.safetensors").exists()
    loaded, _ = load_checkpoint(tmp_path / "dpo")
    template, scores = chat_format(model, tokenizer), []
    for pair in PAIRS:
        ids, mask = torch.tensor(template.encode_dialog((*pair.prompt, pair.chosen)))
        logprobs = loaded(input_ids=ids[None]).logits[0, :-1].log_softmax(-1)
        scores.append((logprobs.gather(1, ids[1:, None])[:, 0] * mask[1:]).sum().item())
    assert sum(scores) / 2 == pytest.approx(log[-1]["chosen_logprob"], abs=1)
    assert sum(scores) / 2 > log[0]["chosen_logprob"] + 5

    toy_model(tokenizer, seed=1, **DENSE_GRANITE).save_pretrained(published)
    with pytest.raises(InputError, match="no longer has the weights"):
        load_checkpoint(tmp_path / "dpo")


def test_supervised_training_starts_from_the_loss_of_the_whole_text(published, tmp_path):
    dialogs, logs = [(*pair.prompt, pair.chosen) for pair in PAIRS[:1]], {}
    for activated in (False, True):
        recipe = SftRecipe(steps=3, **ACTIVATED | {"lora_activated": activated})
        out = tmp_path / str(activated)
        logs[activated] = train_sft(*load_checkpoint(published), dialogs, recipe, out).log
    assert logs[True][0]["loss"] == pytest.approx(logs[False][0]["loss"], abs=1e-4)
    assert logs[True][-1]["loss"] < logs[True][0]["loss"]


def test_what_an_activated_adapter_cannot_do_is_refused(published, tmp_path):
    model, tokenizer = load_checkpoint(published)
    reply, recipe = PAIRS[0].chosen, SftRecipe(steps=1, **ACTIVATED)
    own_systems = [(Message("system", name * 30), Message("user", "Hi"), reply) for name in "ab"]
    with pytest.raises(InputError, match="differ in their system message"):
        train_sft(model, tokenizer, own_systems, recipe, tmp_path / "a")
    windowed = toy_model(tokenizer, "mistral", sliding_window=8)
    with pytest.raises(InputError, match="plain attention"):
        train_sft(windowed, tokenizer, [(*PAIRS[0].prompt, reply)], recipe, tmp_path / "b")


@pytest.fixture
def adapter(published, tmp_path, monkeypatch):
    """Train on a base that is named by a relative path, and then leave that directory."""
    dialogs, out = [(*PAIRS[0].prompt, PAIRS[0].chosen)], tmp_path / "models" / "pretrained_dpo"
    monkeypatch.chdir(tmp_path)
    train_sft(*load_checkpoint(published.name), dialogs, SftRecipe(steps=1, **ACTIVATED), out)
    monkeypatch.chdir(out)
    return out


def test_an_adapter_loads_from_anywhere_and_never_answers_as_its_base(adapter):
    local = LocalModel.load(adapter, Decoding(0.0, max_tokens=2))
    assert run_sync(local.complete(Request(PAIRS[1].prompt))).usage.completion_tokens
    other = [Message("system", "Another policy."), Message("user", "My balance?")]
    with pytest.raises(InputError, match="which this prompt lacks"):
        run_sync(local.complete(Request(other)))


def test_what_needs_whole_weights_refuses_an_adapter_before_any_work(adapter, tmp_path, capsys):
    out = tmp_path / "further"
    assert main(["train", "dpo", "--model", str(adapter), "--out", str(out)]) == 2
    assert "holds only an adapter" in capsys.readouterr().err
    with pytest.raises(InputError, match="holds only an adapter"):
        fimi.train_grpo(adapter, [], [], fimi.GrpoRecipe(steps=1), out)
    assert not list(tmp_path.glob("further*"))
    with pytest.raises(InputError, match="the harness would not apply"):
        measure_general(Workspace(tmp_path, load_profile("pretrained")), ["pretrained_dpo"])
