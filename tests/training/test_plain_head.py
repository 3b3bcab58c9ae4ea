"""The CPU's short cuts give the numbers and gradients of the code that they stand in for."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from threadpoolctl import threadpool_limits
from trl.trainer.utils import add_fused_lm_head

from fimi_banking.training.models.kernels import BlasLinear, ConvolvedLinear
from fimi_banking.training.models.plain_head import use_plain_head
from fimi_banking.training.models.toys import toy_model, toy_tokenizer


def tangled_batch():
    """Rows that part early and late, repeat, end inside another, and have no label."""
    torch.manual_seed(0)
    ids = torch.randint(200, (7, 40))
    ids[1, :25], ids[2], ids[3], ids[5, :1] = ids[0, :25], ids[0], ids[0], ids[0, :1]
    ids[6, :33] = ids[1, :33]
    labels = ids.masked_fill(torch.rand(ids.shape) > 0.5, -100)
    labels[3, 12:] = labels[4] = -100
    return {"input_ids": ids, "labels": labels, "attention_mask": torch.ones_like(ids)}


def scored(model, batch):
    output = model(**batch, fused_lm_head=True)
    weights = torch.linspace(-1, 1, len(output.log_probs))[:, None]
    loss = (weights * output.log_probs + 0.1 * output.entropy).sum()
    gradient = torch.autograd.grad(loss, [w for w in model.parameters() if w.requires_grad])
    return output.log_probs, output.entropy, output.label_mask, gradient


def before_and_after(batch, architecture="llama", lora=False, **settings):
    model = toy_model(toy_tokenizer(), architecture, initializer_range=0.2, **settings)
    if lora:
        get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    add_fused_lm_head(model, temperature=0.8, outputs=("log_probs", "entropy"))
    before, widths = scored(model, batch), []
    use_plain_head(model, 0.8)
    first = model.model.layers[0].mlp
    first.register_forward_hook(lambda _, inputs, __: widths.append(inputs[0][..., 0].numel()))
    torch.testing.assert_close(scored(model, batch), before, atol=1e-3, rtol=1e-3)
    return widths[0]


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("architecture", ["llama", "mistral", "qwen2", "qwen3"])
def test_the_tree_scores_a_batch_as_trl_does_from_fewer_tokens(architecture, lora):
    batch = tangled_batch()
    computed = before_and_after(batch, architecture, lora, sliding_window=None)
    assert computed < batch["input_ids"].numel() / 2


def test_a_batch_without_labels_has_a_gradient_of_zero():
    batch = tangled_batch()
    batch["labels"][:] = -100
    model = toy_model(toy_tokenizer())
    add_fused_lm_head(model, outputs=("log_probs", "entropy"))
    use_plain_head(model)
    assert not any(each.any() for each in scored(model, batch)[-1])


@pytest.mark.parametrize("unusual", ["left padding", "positions"])
def test_a_call_that_the_tree_cannot_answer_goes_to_trl(unusual):
    batch = tangled_batch()
    if unusual == "left padding":
        batch["attention_mask"][0, :5], batch["labels"][0, :6] = 0, -100
    else:
        batch["position_ids"] = torch.arange(0, 80, 2).expand(7, -1)
    assert before_and_after(batch) == batch["input_ids"].numel()


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("kind", [BlasLinear, ConvolvedLinear])
def test_a_fast_linear_layer_agrees_with_the_ordinary_one(kind, frozen, request):
    def results(kind):
        torch.manual_seed(0)
        layer, inputs = kind(48, 80), torch.randn(48, 3, 70).permute(1, 2, 0).requires_grad_()
        outputs = layer.requires_grad_(not frozen)(inputs)
        outputs.square().sum().backward()
        return outputs, inputs.grad, layer.weight.grad, layer.bias.grad

    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(1)
    with threadpool_limits(1):
        torch.testing.assert_close(results(kind), results(torch.nn.Linear), atol=1e-3, rtol=1e-4)
