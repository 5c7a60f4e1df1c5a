"""Share a machine's cores among the ranks that run on it, whichever launcher started them."""

import os
import re
import sys
from contextlib import suppress

from demoreel.loading.torch_support import distributed_rank
from demoreel.runtime.threads import usable_cores

# How many ranks run on this machine, as Open MPI, MPICH and Intel MPI, MVAPICH, and Cray's launcher give it.
_MPI_COUNTS = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE", "PALS_LOCAL_SIZE")


def cores_of_this_rank() -> int:
    """This process's share of the cores, and at least one."""
    own = usable_cores()
    tasks = launched(*_MPI_COUNTS) or _slurm_tasks()
    if tasks == 1:
        return max(1, own // (launched("LOCAL_WORLD_SIZE") or _ranks_inferred()))
    # SLURM and MPI may have bound each task to cores of its own, which must not be divided again.
    return max(1, min(own, (launched("SLURM_CPUS_ON_NODE") or _cores_of_machine()) // tasks))


def launched(*names: str) -> int | None:
    """The count in the first of these environment variables that holds one."""
    counts = (os.environ.get(name, "") for name in names)
    return next((max(1, int(count)) for count in counts if count.isdecimal()), None)


def _slurm_tasks() -> int:
    """The tasks that srun has started on this node. It lists them as in "4(x2),3", which is three nodes."""
    listed = re.findall(r"([0-9]+)(?:\(x([0-9]+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    on_each = [int(tasks) for tasks, nodes in listed for _ in range(int(nodes or 1))]
    node = os.environ.get("SLURM_NODEID", "0")
    return on_each[int(node)] if node.isdecimal() and int(node) < len(on_each) else 1


def _cores_of_machine() -> int:
    """Those of the first process, which no launcher has bound. In a container, they are the container's."""
    with suppress(AttributeError, OSError):
        return len(os.sched_getaffinity(1))
    return os.cpu_count() or 1


def _ranks_inferred() -> int:
    """Lightning and `torch.multiprocessing.spawn` tell only how many ranks there are on all machines together."""
    _, in_all = distributed_rank() or (0, launched("WORLD_SIZE") or 1)
    if in_all == 1 or os.environ.get("MASTER_ADDR", "localhost") in ("localhost", "127.0.0.1", "::1"):
        return in_all
    torch = sys.modules.get("torch")
    gpus: int = torch.cuda.device_count() if torch is not None else 0
    return min(in_all, gpus or in_all)  # there may be other machines, and the custom is one rank for each GPU
