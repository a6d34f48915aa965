"""Small random batches for the losses over sentences."""

import torch


def random_batch(seed, n_sentences=4, n_positions=4, n_targets=4, vocab_size=6, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    logits = 2 * torch.randn(n_sentences, n_positions, vocab_size, generator=generator, dtype=torch.float64)
    targets = torch.randint(1, vocab_size, (n_sentences, n_targets), generator=generator)
    input_lengths = torch.randint(1, n_positions + 1, (n_sentences,), generator=generator)
    target_lengths = torch.randint(0, n_targets + 1, (n_sentences,), generator=generator)
    return logits.to(dtype).requires_grad_(), targets, input_lengths, target_lengths


def uneven(n_sentences, dtype=torch.float64):
    return torch.linspace(-1.5, 2.5, n_sentences, dtype=dtype)


def loss_and_gradient(loss, logits, *labels, **options):
    losses = loss(logits, *labels, reduction="none", **options)
    return losses.detach(), torch.autograd.grad(losses, logits, uneven(len(losses), losses.dtype))[0]
