"""DDP, FSDP2 and tensor parallelism, on two gloo processes on loopback."""

import copy
import datetime
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn, randn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import mylib
from mylib.compile_backend.select import timing
from tests.helpers import kernels_that_run

OPTIONS = {"mylib.strict": True}


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(256, 1280, bias=False), nn.Linear(1280, 256, bias=False)

    def forward(self, x):
        heads = self.up(x).unflatten(-1, (-1, 32)).transpose(1, 2)
        attended = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return self.down(attended.transpose(1, 2).flatten(2))


def data_parallel(model, mesh):
    wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)  # so the graph is split
    return torch.compile(wrapped, backend="mylib", options=OPTIONS)


def sharded(model, mesh):
    model.compile(backend="mylib", options=OPTIONS)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh):
    parallelize_module(model, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return torch.compile(model, backend="mylib", options=OPTIONS)


def work(rank, store):
    torch.set_num_threads(1)
    limit = datetime.timedelta(minutes=10)
    dist.init_process_group("gloo", f"file://{store}", limit, world_size=2, rank=rank)
    timing.trial = None  # ranks must not time
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    batches = randn(2, 2, 40, 256)
    for spread in (data_parallel, sharded, tensor_parallel):
        torch.compiler.reset()
        model = Layer()
        oracle = copy.deepcopy(model).double()
        x = batches.flatten(0, 1)
        oracle(x.double()).square().mean().backward()
        parallel = spread(model, mesh)
        for _ in range(2):  # a kernel's first call is recorded twice if it loads the library
            model.zero_grad()
            with kernels_that_run() as ran:
                out = parallel(x if spread is tensor_parallel else batches[rank])
                out.square().mean().backward()
        for ours, theirs in zip(model.parameters(), oracle.parameters(), strict=True):
            whole = ours.grad.full_tensor() if isinstance(ours.grad, DTensor) else ours.grad
            torch.testing.assert_close(whole.double(), theirs.grad, rtol=1e-4, atol=1e-8)
        choices = [None, None]
        dist.all_gather_object(choices, sorted(ran))
        assert choices[0] == choices[1], (spread, choices)
        assert {"mylib::linear", "mylib::attention_backward"} <= set(ran), (spread, ran)

    x, w = batches[0], randn(64, 256)
    got = mylib.ops.linear(distribute_tensor(x, mesh), distribute_tensor(w, mesh, [Shard(0)]))
    torch.testing.assert_close(got.full_tensor(), x @ w.T)
    dist.barrier()
    dist.destroy_process_group()
    os._exit(0)  # gloo aborts if one of its threads frees a tensor while Python shuts down


def test_two_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torch.multiprocessing.spawn(work, (tmp_path / "store",), nprocs=2)
