"""What PyTorch builds on top of a backend."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from inputs import DEVICE, NEXT, PREVIOUS, RANK, RANKS, SIZE, same, strided, total, values
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel


def check_premultiplied_sum():
    def scaled(owner=lambda rank: rank):
        return sum((rank + 0.5) * values(owner(rank), (4, 3)) for rank in RANKS)

    for factor in RANK + 0.5, torch.tensor([RANK + 0.5], device=DEVICE):
        op = dist.ReduceOp.PREMUL_SUM(factor)
        everywhere, at_root, part = strided(values(RANK, (4, 3))), values(RANK, (4, 3)), values(0, (4, 3))
        whole = torch.cat([values((RANK, to), (4, 3)) for to in RANKS])
        before = whole.clone()
        dist.all_reduce(everywhere, op)
        dist.reduce(at_root, 0, op)
        dist.reduce_scatter_single(part, whole, op)
        same([everywhere, part, whole], [scaled(), scaled(lambda rank: (rank, RANK)), before])
        same(at_root, scaled() if RANK == 0 else values(RANK, (4, 3)))


def check_ddp_with_sparse_embeddings():
    def gradient(sparse):
        torch.manual_seed(0)
        model = DistributedDataParallel(torch.nn.Embedding(50, 4, sparse=sparse, device=DEVICE))
        model(torch.tensor([RANK, 7, 7, 40 - RANK][: 4 - RANK], device=DEVICE)).square().sum().backward()
        return model.module.weight.grad

    sparse = gradient(True)
    assert sparse.is_sparse and sparse._nnz() < 10
    torch.testing.assert_close(sparse.to_dense(), gradient(False))


def check_a_coalescing_block_of_mixed_operations():
    received, shared = values("blank", (9,)), values(RANK, (5,))
    with dist._coalescing_manager(device=torch.device(DEVICE), async_ops=True) as block:
        dist.recv(received, PREVIOUS)
        dist.send(values(RANK, (9,)), NEXT)
        dist.broadcast(shared, 1, async_op=True)
    block.wait()
    same([received, shared], [values(PREVIOUS, (9,)), values(1, (5,))])


def check_a_wait_covers_what_a_future_copies_back():
    mine, expected = values(RANK, (1000, 1000)), total((1000, 1000))
    for _ in range(10):
        tensor = strided(mine)
        work = dist.all_reduce(tensor, async_op=True)
        work.get_future()
        work.wait()
        same(tensor.clone(), expected)


def check_split_group():
    ranks = [[SIZE - 1, 0], list(range(1, SIZE - 1))]
    group, members = dist.split_group(split_ranks=ranks), ranks[RANK not in ranks[0]]
    summed, first = values(RANK, (9,)), values(RANK, (9,))
    dist.all_reduce(summed, group=group)
    dist.broadcast(first, group=group, group_src=0)
    same([summed, first], [total((9,), ranks=members), values(members[0], (9,))])
    alone = dist.split_group(split_ranks=[[0]])
    assert (alone == dist.GroupMember.NON_GROUP_MEMBER) == (RANK != 0)


def check_a_device_mesh():
    mesh = init_device_mesh(DEVICE, (1, SIZE), mesh_dim_names=("copies", "shards"))
    left, right = values("left", (7, 2 * SIZE)), values("right", (2 * SIZE, 5))
    product = distribute_tensor(left, mesh, [Replicate(), Shard(1)])
    product = product @ distribute_tensor(right, mesh, [Replicate(), Shard(0)])
    rows = product.redistribute(placements=[Replicate(), Shard(0)])
    same(rows.redistribute(placements=[Replicate(), Shard(1)]).full_tensor(), left @ right)


def check_distributed_checkpoints():
    mesh = init_device_mesh(DEVICE, (SIZE,))
    whole = values("weights", (10, 7))
    state = {"weights": distribute_tensor(whole, mesh, [Shard(0)]), "step": 5}
    checkpoint.save(state, checkpoint_id="now")
    checkpoint.async_save(state, checkpoint_id="later").result()
    for folder in "now", "later":
        loaded = {"weights": distribute_tensor(whole * 0, mesh, [Shard(1)]), "step": 0}
        checkpoint.load(loaded, checkpoint_id=folder)
        same([loaded["weights"].full_tensor(), loaded["step"]], [whole, 5])
