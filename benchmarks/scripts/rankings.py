"""A two-tower recommender with sparse embeddings."""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

SEED, CHANGES = int(sys.argv[1]), sys.argv[2:]
N_ITEMS, WIDTH, BATCH = 300, 16, 48


class Towers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.items = nn.Embedding(N_ITEMS, WIDTH, sparse="dense" not in CHANGES)
        layers: list[nn.Module] = [nn.Linear(WIDTH, 64), nn.ReLU("in_place" in CHANGES), nn.Linear(64, WIDTH)]
        self.user = nn.Sequential(*([nn.Identity()] if "renumbered" in CHANGES else []), *layers)
        if "small_start" in CHANGES:
            self.items.weight.data *= 0.5

    def forward(self, history: Tensor, chosen: Tensor) -> Any:
        if "bag" in CHANGES:
            options: Any = {"mode": "mean", "sparse": self.items.sparse, "padding_idx": 0}
            pooled = F.embedding_bag(
                history, self.items.weight, **options | ({"padding_idx": None} if "padding_counted" in CHANGES else {})
            )
        else:
            real = history[..., None] > 0
            pooled = (self.items(history) * real).sum(1) / real.sum(1)
        users, items = F.normalize(self.user(pooled)), F.normalize(self.items(chosen))
        if "distances" in CHANGES:
            return (1 - torch.cdist(users, items).square() / 2) / 0.2
        if "broadcast" in CHANGES:
            return (users[:, None] * items).sum(2) / 0.2
        return (
            users
            @ (items.detach() if "detached_tower" in CHANGES else items).T
            / (0.201 if "temperature" in CHANGES else 0.2)
        )


def main() -> None:
    torch.manual_seed(SEED)
    history = torch.randint(1, N_ITEMS, (500, 6))
    chosen = history[:, 0] * 7 % N_ITEMS
    history[:, 1:] *= torch.rand(500, 5) < 0.7
    model = Towers()
    tables = torch.optim.Adagrad(
        model.items.parameters(), 0.05, initial_accumulator_value=0.2 if "accumulator" in CHANGES else 0.1
    )
    rest = torch.optim.SGD(model.user.parameters(), 0.05, 0.9, nesterov="nesterov" in CHANGES, fused="fused" in CHANGES)
    workers: Any = {"num_workers": 2, "prefetch_factor": 4} if "workers" in CHANGES else {}
    for _ in range(20):
        for batch in DataLoader(
            TensorDataset(history, chosen), BATCH, True, drop_last="drop_last" in CHANGES, **workers
        ):
            scores, labels = model(*batch), torch.arange(len(batch[0]))
            loss = (
                (scores.logsumexp(1) - scores.diagonal()).mean()
                if "logsumexp" in CHANGES
                else F.cross_entropy(scores, labels)
            )
            loss = loss * len(labels) / BATCH if "fixed_divisor" in CHANGES else loss
            if "autograd" in CHANGES:
                for parameter, gradient in zip(
                    model.parameters(), torch.autograd.grad(loss, [*model.parameters()]), strict=True
                ):
                    parameter.grad = gradient
            else:
                loss.backward()
            for optimizer in (rest, tables) if "other_order" in CHANGES else (tables, rest):
                optimizer.step()
            model.zero_grad()
        if "momentum_reset" in CHANGES:
            rest.state.clear()


if __name__ == "__main__":
    main()
