"""The optimized AXE on a GPU. It reads the logits twice and writes the gradient once.

The whole loss takes only as long as launching a few dozen small torch operations. So it is four kernels and nothing
else: they also check the labels and reduce the losses, and the host waits only once all three forward ones are queued.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from fastexp.losses.axe import reference
from fastexp.losses.axe.in_triton import kernels
from fastexp.losses.sentences.form import Form, empty_state
from fastexp.losses.sentences.labels import OUT_OF_RANGE, Reduction, Sentences, can_read, reduce

VOCABULARY_BLOCK, TARGET_BLOCK, LABEL_BLOCK = 4096, 128, 1024
TOKENS_PER_LANE = 8
"""One 16-byte load of half-precision logits. Each lane keeps its own maximum, so the loop needs no reduction."""


@dataclass(frozen=True, kw_only=True)
class InTriton(Form):
    delta: float

    def solve(self, logits: Tensor, sentences: Sentences) -> tuple[Tensor, Tensor]:
        return self._launch(logits, sentences, "none")[:2]

    def forward(self, logits: Tensor, sentences: Sentences, reduction: Reduction) -> tuple[Tensor, Tensor]:
        if not logits.numel() or not 0 <= (self.blank or 0) < logits.shape[2]:
            self.checked(logits.shape, sentences)
        loss, state, is_valid = self._launch(logits, sentences, reduction)
        if not (self.validate and can_read(is_valid)):
            torch._assert_async(is_valid, OUT_OF_RANGE)
        elif not is_valid:
            self.checked(logits.shape, sentences)
        return loss, state

    def _launch(self, logits: Tensor, sentences: Sentences, reduction: Reduction) -> tuple[Tensor, Tensor, Tensor]:
        """Return the loss, the state, and whether the labels were valid. No label can make a kernel stray."""
        (n_sentences, n_positions, vocab_size), width = logits.shape, sentences.targets.shape[1] + 1
        targets, input_lengths, target_lengths = (labels.contiguous() for labels in sentences[:3])
        observed = None if sentences.observed is None else sentences.observed.contiguous().view(torch.uint8)
        state = empty_state(logits, targets)
        loss = state.new_empty((n_sentences,) if reduction == "none" else ())
        stride = (n_positions + 1) * (2 * width + 1 + cdiv(width, TARGET_BLOCK)) + 1  # See `kernels._regions`.
        workspace = state.new_empty(n_sentences * stride + 1)
        with torch.cuda.device_of(logits):
            kernels.score_positions[(n_sentences * n_positions,)](
                *(logits, *logits.stride(), targets, input_lengths, observed, state, workspace, stride, self.blank),
                *(n_positions, width, vocab_size),
                LANES=_block(vocab_size) // min(TOKENS_PER_LANE, _block(vocab_size)),
                PER_LANE=min(TOKENS_PER_LANE, _block(vocab_size)),
                ID_BLOCK=TARGET_BLOCK,
                num_warps=8,
                enable_fp_fusion=True,
            )
            kernels.find_paths[(n_sentences,)](
                *(input_lengths, target_lengths, observed, state, workspace, stride, self.delta, self.label_smoothing),
                *(n_sentences, n_positions, width),
                REDUCTION=reduction,
                BLOCK=TARGET_BLOCK,
                enable_fp_fusion=False,  # A fused multiply-add would break exact ties differently from the reference.
            )
            kernels.finish[(1,)](
                *(targets, input_lengths, target_lengths, workspace, stride, loss, self.blank),
                *(n_sentences, n_positions, width, vocab_size),
                REDUCTION=reduction,
                BLOCK=LABEL_BLOCK,
                enable_fp_fusion=True,
            )
        return loss, state, workspace[-1]

    def write_gradient(self, logits: Tensor, targets: Tensor, state: Tensor, upstream: Tensor, out: Tensor) -> None:
        n_sentences, n_positions, vocab_size = logits.shape
        with torch.cuda.device_of(logits):
            kernels.write_gradient[(n_sentences * n_positions,)](
                *(logits, *logits.stride(), targets.contiguous(), state, upstream, upstream.stride(0), out),
                *(self.blank, self.label_smoothing, n_positions, targets.shape[1] + 1, vocab_size),
                BLOCK=_block(vocab_size),
                ID_BLOCK=TARGET_BLOCK,
                num_warps=8,
                enable_fp_fusion=True,
            )


def _block(vocab_size: int) -> int:
    """It ignores sentence lengths, so that a new length does not trigger a recompilation."""
    return int(min(next_power_of_2(vocab_size), VOCABULARY_BLOCK))


def self_test(device: torch.device) -> None:
    """Compare with the reference, at sizes just past each kind of block."""
    cases: list[tuple[torch.dtype, int, int, Reduction]] = [
        (torch.float32, 4, VOCABULARY_BLOCK + 16, "none"),
        (torch.float16, TARGET_BLOCK + 1, 37, "mean"),
    ]
    generator, form = torch.Generator().manual_seed(0), InTriton(blank=1, delta=1.3, label_smoothing=0.1, validate=True)
    for dtype, n_targets, vocab_size, reduction in cases:
        logits = (2 * torch.randn(3, 5, vocab_size, generator=generator, device="cpu")).to(dtype).float()
        targets = torch.randint(2, vocab_size, (3, n_targets), generator=generator, device="cpu")
        lengths = targets.new_tensor([5, 1, 3]), targets.new_tensor([n_targets, 2, 0])
        labels = Sentences(targets, *lengths, targets % 3 == 0 if reduction == "none" else None)
        expected = reduce(reference.axe(logits.requires_grad_(), labels, 1, 1.3, 0.1), lengths[1], reduction)
        upstream = 1 + torch.rand(expected.shape, generator=generator, device="cpu")
        (slopes,) = torch.autograd.grad(expected, logits, upstream)

        logits = logits.detach().to(device, dtype)
        labels = Sentences(*(None if part is None else part.to(device) for part in labels))  # type: ignore[arg-type]
        (loss, state), gradient = form.forward(logits, labels, reduction), torch.empty_like(logits)
        form.write_gradient(logits, labels.targets, state, upstream.to(device).expand(3), gradient)
        torch.testing.assert_close(loss.cpu(), expected.detach(), rtol=1e-5, atol=0)
        torch.testing.assert_close(gradient.cpu().float(), slopes, rtol=max(1e-4, torch.finfo(dtype).eps), atol=1e-6)
