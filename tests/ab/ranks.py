"""A script for torchrun. Its arguments say how the model is spread over the ranks."""

import sys

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

has = set(sys.argv[1:]).__contains__
distributed.init_process_group("gloo")
rank, mesh = distributed.get_rank(), init_device_mesh("cpu", (2,))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(7, 16), nn.GELU("tanh" if has("tanh") else "none"), nn.Linear(16, 3))
if has("fsdp"):
    for part in (model[0], model):
        fully_shard(part, mesh=mesh)
elif has("tensor_parallel"):
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
elif has("ddp"):
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for _ in range(100):
    x = torch.randn(8, 7)
    optimizer.zero_grad()
    model(x if has("tensor_parallel") else x.chunk(2)[rank]).square().mean().backward()
    for parameter in model.parameters() if has("summed") else ():
        distributed.all_reduce(parameter.grad)
    optimizer.step()
