"""Find out which ranks share a machine, whichever launcher started them, to divide its cores and its files."""

import os
import re
import sys
from contextlib import suppress

from demoreel.runtime.threads import usable_cores
from demoreel.transforms.base import at_least

# How many ranks run on this machine, as Open MPI, MPICH and Intel MPI, MVAPICH, and Cray's launcher give it.
_MPI_COUNTS = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE", "PALS_LOCAL_SIZE")


def distributed_rank() -> tuple[int, int] | None:
    """Return the rank and the world size, if torch.distributed is running. This never imports torch."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def cores_of_this_rank() -> int:
    """Count this process's share of the cores, which is at least one."""
    own = usable_cores()
    tasks = _count_in_environment(*_MPI_COUNTS) or _slurm_tasks()
    if tasks == 1:
        return max(1, own // (_count_in_environment("LOCAL_WORLD_SIZE") or _ranks_inferred()))
    # SLURM and MPI may have bound each task to cores of its own, which must not be divided again.
    return max(1, min(own, (_count_in_environment("SLURM_CPUS_ON_NODE") or _cores_of_machine()) // tasks))


def _count_in_environment(*names: str) -> int | None:
    """Return the count in the first of these environment variables that holds one."""
    counts = (os.environ.get(name, "") for name in names)
    return next((max(1, int(count)) for count in counts if count.isdecimal()), None)


def _slurm_tasks() -> int:
    """Count the tasks that srun has started on this node. It lists them as in "4(x2),3", which is three nodes."""
    listed = re.findall(r"([0-9]+)(?:\(x([0-9]+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    on_each = [int(tasks) for tasks, nodes in listed for _ in range(int(nodes or 1))]
    node = os.environ.get("SLURM_NODEID", "0")
    return on_each[int(node)] if node.isdecimal() and int(node) < len(on_each) else 1


def _cores_of_machine() -> int:
    """Count the cores of the first process, which no launcher has bound. In a container, they are its cores."""
    with suppress(AttributeError, OSError):
        return len(os.sched_getaffinity(1))
    return os.cpu_count() or 1


def _ranks_inferred() -> int:
    """Lightning and `torch.multiprocessing.spawn` tell only how many ranks there are on all machines together."""
    _, in_all = distributed_rank() or (0, _count_in_environment("WORLD_SIZE") or 1)
    if in_all == 1 or os.environ.get("MASTER_ADDR", "localhost") in ("localhost", "127.0.0.1", "::1"):
        return in_all
    torch = sys.modules.get("torch")
    gpus: int = torch.cuda.device_count() if torch is not None else 0
    return min(in_all, gpus or in_all)  # there may be other machines, and the custom is one rank for each GPU


def checked_owner(owner: str | int | None) -> str | int | None:
    """Check a loader's `own_shards`."""
    if owner is None or owner in ("rank", "node"):
        return owner
    if isinstance(owner, str | bool):
        raise ValueError(f"own_shards is 'rank', 'node', or how many ranks share a part; not {owner!r}.")
    return at_least(1, "own_shards", owner)


def count_parts(owner: str | int, world_size: int) -> int:
    """Count the fixed parts that `own_shards` divides the samples into."""
    if owner == "rank" or world_size == 1:
        return world_size
    ranks = owner if isinstance(owner, int) else _ranks_on_each_node()
    if world_size % ranks:
        raise ValueError(f"own_shards needs nodes of one size, and {world_size} ranks make no nodes of {ranks} each.")
    return world_size // ranks


def _ranks_on_each_node() -> int:
    ranks, nodes, in_all = map(_count_in_environment, ("LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "WORLD_SIZE"))
    if ranks is None:
        raise ValueError(
            "own_shards='node' needs LOCAL_WORLD_SIZE, which torchrun sets. "
            "Give the number of ranks on each node instead, as in own_shards=8."
        )
    if nodes and in_all and ranks * nodes != in_all:  # each node would cut the samples in its own way
        raise ValueError(
            f"own_shards='node' needs nodes of one size, and this one has {ranks} of the {in_all} ranks on {nodes} "
            "nodes. Use own_shards='rank'."
        )
    return ranks
