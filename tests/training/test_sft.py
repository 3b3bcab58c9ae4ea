import json

import pytest
import torch
from filelock import FileLock
from peft import PeftModel
from support.gradients import watch_loss
from support.one_dialog import DIALOG, REPLIES, TOOLS

from fimi_banking.chat.messages import Message
from fimi_banking.files.inputs import InputError
from fimi_banking.settings.recipes import SftRecipe
from fimi_banking.training.models.checkpoints import load_checkpoint, weights_hash
from fimi_banking.training.models.muon import MuonAdamW
from fimi_banking.training.models.templates import ChatFormat
from fimi_banking.training.models.toys import toy_model, toy_tokenizer
from fimi_banking.training.record import Outcome, read_log
from fimi_banking.training.sft import grouped_by_length, shuffled, train_sft

TOKENIZER = toy_tokenizer("brief")
DIALOGS = [DIALOG, DIALOG[:3], DIALOG[:5]]


def recipe(**settings):
    return SftRecipe(**{"steps": 4, "batch_size": 2, "warmup_steps": 0} | settings)


def trained(out, validate=None, **settings):
    model = toy_model(TOKENIZER)
    return model, train_sft(model, TOKENIZER, DIALOGS, recipe(**settings), out, validate=validate)


@pytest.mark.parametrize(
    ("template", "settings"),
    [
        ("brief", {}),
        ("qwen3", {"lora_rank": 2, "activation_checkpointing": True}),
        ("gemma4", {"precision": "bfloat16"}),
    ],
)
def test_pitfall_8_only_the_assistants_tokens_get_a_gradient(
    template, settings, tmp_path, monkeypatch
):
    tokenizer = toy_tokenizer(template)
    model = toy_model(tokenizer)
    rows = watch_loss(model, monkeypatch)
    dialogs = [DIALOG, DIALOG[:5]]
    outcome = train_sft(
        model, tokenizer, dialogs, recipe(steps=1, **settings), tmp_path, tools=TOOLS
    )
    turns = [ChatFormat(tokenizer).turn(reply).text for reply in REPLIES]
    learnt = {tokenizer.decode([ids[at] for at in positions]) for ids, positions in rows}
    assert learnt == {"".join(turns), "".join(turns[:2])}
    lengths = [len(ChatFormat(tokenizer).encode_dialog(dialog, TOOLS).ids) for dialog in dialogs]
    assert outcome.log[-1]["tokens"] == sum(lengths)


def test_padding_and_micro_batches_do_not_change_the_loss_or_its_gradient(tmp_path):
    together, apart = (trained(tmp_path / str(size), micro_batch=size)[1] for size in (2, 1))
    for key in ("loss", "grad_norm", "tokens"):
        expected = [row[key] for row in together.log]
        assert [row[key] for row in apart.log] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("settings", [{}, {"optimizer": "muon"}, {"lora_rank": 2}])
def test_an_interrupted_run_ends_with_the_same_weights(settings, tmp_path):
    def validator(*rewards):
        remaining = list(rewards)
        return lambda model: {"reward": remaining.pop(0)}

    settings = settings | {"steps": 6, "checkpoint_every": 2}
    whole, expected = trained(tmp_path / "whole", validator(0, 1, 3, 2), **settings)
    with pytest.raises(IndexError):
        trained(tmp_path / "cut", validator(0, 1), **settings)
    with pytest.raises(InputError, match="has not finished"):
        Outcome.load(tmp_path / "cut")
    (tmp_path / "cut" / "checkpoints" / "checkpoint-4").mkdir()
    with (tmp_path / "cut" / "log.jsonl").open("a") as log:
        log.write('{"step":4,"lo')
    resumed, outcome = trained(tmp_path / "cut", validator(3, 2), **settings)
    assert weights_hash(resumed) == weights_hash(whole) != weights_hash(toy_model(TOKENIZER))
    assert [row["step"] for row in outcome.log] == list(range(7))
    assert (outcome.best_step, outcome.log[-1]["tokens"]) == (4, expected.log[-1]["tokens"])
    again, _ = trained(tmp_path / "cut", validator(), **settings)
    assert weights_hash(again) == weights_hash(whole)


@pytest.mark.parametrize("best", [0, 1, 2])
def test_the_checkpoint_holds_the_weights_that_validated_best(best, tmp_path):
    seen = []

    def validate(model):
        seen.append(weights_hash(model))
        return {"reward": float(len(seen) - 1 == best)}

    model, outcome = trained(tmp_path, validate, steps=3, checkpoint_every=2)
    assert len(set(seen)) == 3 and outcome.best_step == [0, 2, 3][best]
    loaded, tokenizer = load_checkpoint(tmp_path)
    assert weights_hash(loaded) == weights_hash(model) == seen[best]
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in loaded.generation_config.eos_token_id
    assert loaded.config.use_cache and not (tmp_path / "checkpoints").exists()
    assert not any(str(tmp_path) in path.read_text() for path in tmp_path.glob("*.json*"))


def test_lora_leaves_a_merged_checkpoint_and_its_adapter(tmp_path):
    model, _ = trained(tmp_path, lora_rank=2, learning_rate=0.05)
    ids, base = torch.tensor([TOKENIZER.encode("Block my card.")]), toy_model(TOKENIZER)
    assert torch.equal(model.lm_head.weight, base.lm_head.weight)
    assert not torch.allclose(model(ids).logits, base(ids).logits, atol=1e-3)
    adapted = PeftModel.from_pretrained(base, tmp_path / "adapter")
    for other in (adapted, load_checkpoint(tmp_path)[0]):
        torch.testing.assert_close(other(ids).logits, model(ids).logits)
    assert all(weight.requires_grad for weight in model.parameters())
    assert train_sft(model, TOKENIZER, DIALOGS, recipe(lora_rank=2), tmp_path / "next").best_step


def test_a_folder_is_never_taken_over(tmp_path):
    trained(tmp_path / "run", steps=1)
    before = (tmp_path / "run" / "model.safetensors").read_bytes()
    for model, dialogs, settings, cause in [
        (toy_model(TOKENIZER), DIALOGS, {"learning_rate": 1.0}, r"learning_rate \(0.003 against"),
        (toy_model(TOKENIZER, seed=1), DIALOGS, {}, "starting_weights"),
        (toy_model(TOKENIZER), [DIALOG] * 3, {}, "data"),
    ]:
        with pytest.raises(InputError, match=cause):
            train_sft(model, TOKENIZER, dialogs, recipe(steps=1, **settings), tmp_path / "run")
    assert (tmp_path / "run" / "model.safetensors").read_bytes() == before
    with FileLock(tmp_path / "run" / ".lock"), pytest.raises(InputError, match="another process"):
        trained(tmp_path / "run", steps=1)
    with pytest.raises(InputError, match="holds other files"):
        trained(tmp_path)
    with pytest.raises(InputError, match="cannot be written"):
        trained(tmp_path / "run" / "config.json")
    manifest = tmp_path / "run" / "training.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    with pytest.raises(InputError, match="newer"):
        Outcome.load(tmp_path / "run")


@pytest.mark.parametrize(
    ("template", "dialogs", "cause"),
    [
        ("smollm2", [DIALOG], "drops tool"),
        ("brief", [], "no dialogs"),
        ("brief", [DIALOG, DIALOG[:2]], "dialog 2 has no assistant message"),
        ("brief", [[*DIALOG, DIALOG[-1]]], "dialog 1: an assistant message must follow"),
        ("brief", [[Message("user", "Hi " * 700), DIALOG[-1]]], "the limit is 2,048"),
    ],
)
def test_unusable_data_is_refused_before_anything_is_written(template, dialogs, cause, tmp_path):
    tokenizer = toy_tokenizer(template)
    with pytest.raises(InputError, match=cause):
        train_sft(toy_model(tokenizer), tokenizer, dialogs, recipe(), tmp_path)
    assert not list(tmp_path.iterdir())


def test_divergence_stops_the_run(tmp_path):
    with pytest.raises(InputError, match="diverged"):
        trained(tmp_path, learning_rate=1e30)


def test_a_log_reads_the_same_as_people_save_it(tmp_path):
    (tmp_path / "log.jsonl").write_bytes(b'\xef\xbb\xbf{"step":0}\r\n\r\n{"step":1}')
    assert read_log(tmp_path) == [{"step": 0}, {"step": 1}]


def test_grouping_keeps_every_dialog_and_cuts_padding():
    order = shuffled(100, 256, seed=0)
    grouped = grouped_by_length(order, lambda index: index, 8, seed=0)
    assert sorted(grouped) == sorted(order) and sorted(order[100:200]) == list(range(100))

    def padding(indices):
        return sum(8 * max(indices[at : at + 8]) for at in range(0, 256, 8)) - sum(indices)

    assert padding(grouped) < padding(order) / 4


def test_muon_moves_projections_as_torchs_own_does():
    ours, theirs, start = (toy_model(TOKENIZER) for _ in range(3))
    names = [name for name, _ in ours.named_parameters() if "proj" in name]
    matrices = [theirs.get_parameter(name) for name in names]
    reference = torch.optim.Muon(matrices, 0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    optimizer, generator = MuonAdamW(ours, 0.01, 0.1), torch.Generator().manual_seed(0)
    for _ in range(3):
        for first, second in zip(ours.parameters(), theirs.parameters(), strict=True):
            first.grad = torch.randn(first.shape, generator=generator)
            second.grad = first.grad.clone()
        optimizer.step()
        reference.step()
    for name in names:
        moved, expected = (
            m.get_parameter(name) - start.get_parameter(name) for m in (ours, theirs)
        )
        assert (moved - expected).norm() < 0.05 * expected.norm()
    assert not torch.equal(ours.lm_head.weight, start.lm_head.weight)
