"""Finds out which tokens a trainer's loss really depends on."""


def watch_loss(model):
    """Return a list that fills with (ids, positions) for each row that gets a backward pass.

    TRL's fused head never builds logits. The logits at a position are a function of the final
    hidden state there and nothing else, so their gradient is zero exactly when that state's is.
    `positions` are those of the tokens that are predicted with a gradient.
    """
    rows = []

    def after_forward(_, arguments, options, output):
        hidden = output.last_hidden_state
        if hidden.requires_grad:
            hidden.register_hook(lambda gradient: note(options["input_ids"], gradient))

    def note(batch, gradient):
        for ids, touched in zip(batch.tolist(), gradient.ne(0).any(-1), strict=True):
            rows.append((ids, [position + 1 for position in touched.nonzero()[:, 0].tolist()]))

    model.get_decoder().register_forward_hook(after_forward, with_kwargs=True)
    return rows
