"""A user's models and data for sharded runs, and faults that only a sharded run has."""

import torch
from torch import nn

from fastexp.models import DLRM


class Sentences(torch.utils.data.Dataset):
    """Token ids and their targets. Every `void_every`-th sentence has no target that counts."""

    def __init__(self, size, void_every=0):
        self.tokens = torch.randint(11, (size, 5), generator=torch.Generator().manual_seed(size))
        self.targets = (self.tokens * 3 + 1) % 11
        self.targets[:, 3:][self.tokens[:, 3:] > 7] = -100
        if void_every:
            self.targets[torch.arange(size) % void_every < void_every // 2] = -100

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, k):
        return self.tokens[k], self.targets[k]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(7, 9), nn.Linear(9, 7)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Tagger(nn.Module):
    """Its sizes do not divide among ranks, its output layer is tied, and one weight is never used."""

    def __init__(self, fault=None):
        super().__init__()
        self.fault, self.calls = fault, 0
        self.embed, self.blocks = nn.Embedding(11, 7), nn.ModuleList(Block() for _ in range(3))
        self.head, self.unused, self.rare = nn.Linear(7, 11), nn.Linear(1, 1), nn.Linear(7, 7)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.linspace(0, 1, 7))
        if fault == "scalar":
            self.scale = nn.Parameter(torch.ones(()))

    def forward(self, tokens):
        is_sharded = type(self.blocks[0]) is not Block
        self.calls += self.training and is_sharded
        x = self.embed(tokens) + self.shift
        for k, block in enumerate(self.blocks):
            if not (self.fault == "layer_drop" and is_sharded and self.training and torch.distributed.get_rank() == k):
                x = block(x)
        if (tokens[:, 0] == 3).any():  # As an expert is, which only some ranks use.
            x = x + self.rare(x) * (tokens[:, :1, None] == 3)
        if is_sharded and self.fault == "gradient" and x.requires_grad:
            x.register_hook(lambda gradient: gradient * 1.02)
        if is_sharded and self.fault == "evaluation" and not self.training:
            x = x * 1.01
        return self.head(x).transpose(1, 2)


class FaultyDLRM(DLRM):
    def __init__(self, table_sizes, n_dense, fault, sharded_tables=False, impl="optimized", **sizes):
        super().__init__(table_sizes, n_dense, sharded_tables=sharded_tables, impl=impl, **sizes)
        self.fault = fault if sharded_tables else None
        if self.fault == "start":
            self.sparse.tables.embedding_bag_configs()[5].init_fn = nn.init.zeros_

    def forward(self, dense, ids):
        if self.fault == "averaged":  # TorchRec's default.
            from torchrec.distributed.comm_ops import set_gradient_division

            set_gradient_division(True)
        if self.fault == "rate":
            for _, fused in self.sparse.tables.fused_optimizer.optimizers:
                fused.param_groups[0]["lr"] *= 1.001
                fused.step()
        if self.fault == "row" and self.training:
            ids = torch.where(torch.arange(ids.shape[1]) == 8, 1, ids)
        return super().forward(dense, ids)


class TorchRecsDCN(nn.Module):
    """TorchRec's own model, with its tables on `meta`."""

    def __init__(self, table_sizes):
        from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
        from torchrec.models.dlrm import DLRM_DCN

        super().__init__()
        self.names = [f"c{k}" for k in range(len(table_sizes))]
        configs = [
            EmbeddingBagConfig(name=name, feature_names=[name], num_embeddings=size, embedding_dim=8)
            for name, size in zip(self.names, table_sizes, strict=True)
        ]
        self.net = DLRM_DCN(EmbeddingBagCollection(configs, device=torch.device("meta")), 13, [16, 8], [16, 1], 2, 4)

    def forward(self, dense, ids):
        from torchrec import KeyedJaggedTensor

        lengths = torch.ones(ids.numel(), dtype=torch.int32)
        return self.net(dense, KeyedJaggedTensor(self.names, ids.T.flatten(), lengths=lengths))[:, 0]
