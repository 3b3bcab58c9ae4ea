"""Finds out which tokens a trainer's loss really depends on."""

import torch

from fimi_banking.training.models import plain_head


def watch_loss(model, monkeypatch):
    """Return a list that fills with (ids, positions) for each row that gets a backward pass.

    TRL's fused head never builds logits. The logits at a position are a function of the final
    hidden state there and nothing else, so their gradient is zero exactly when that state's is.
    `positions` are those of the tokens that are predicted with a gradient. The plain head
    shares states between rows, so there we watch each token's log-probability and entropy.
    """
    rows, batches = [], []
    trim, wrap = plain_head.up_to_last_label, plain_head.as_trl_output

    def trimming(batch, mask):
        batches.append(batch)
        return trim(batch, mask)

    def wrapping(mask, chosen, entropy, *rest):
        batch, both = batches.pop(), torch.stack([chosen, entropy], -1)
        if both.requires_grad:
            zeros = both.new_zeros(*mask.shape, 2)
            both.register_hook(lambda each: note(batch, zeros.index_put((mask,), each)))
        return wrap(mask, *both.unbind(-1), *rest)

    def after_forward(_, arguments, options, output):
        hidden = output.last_hidden_state
        if hidden.requires_grad:
            hidden.register_hook(lambda gradient: note(options["input_ids"], gradient))

    def note(batch, gradient):
        for ids, touched in zip(batch.tolist(), gradient.ne(0).any(-1), strict=True):
            rows.append((ids, [position + 1 for position in touched.nonzero()[:, 0].tolist()]))

    model.get_decoder().register_forward_hook(after_forward, with_kwargs=True)
    monkeypatch.setattr(plain_head, "up_to_last_label", trimming)
    monkeypatch.setattr(plain_head, "as_trl_output", wrapping)
    return rows
