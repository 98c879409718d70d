"""`python -m tests.updates.trainer SIZE`: rank 0 of a gloo group on loopback.

It joins as the trainers that were written for SGLang do, and prints its port. Each line of its
input names a safetensors file, whose tensors it broadcasts in the order of their names.
"""

import subprocess
import sys
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
from safetensors.torch import load_file

GROUP = "weight_update_group"


class Trainer:
    def __init__(self, process, size):
        self._process = process
        port = int(process.stdout.readline())
        self.joining = {"master_address": "127.0.0.1", "master_port": port, "backend": "gloo"}
        self.joining |= {"rank_offset": 1, "world_size": size}

    def broadcast(self, file):
        """Returns the fields that announce it."""
        print(file, file=self._process.stdin, flush=True)
        names, tensors = zip(*sorted(load_file(file).items()), strict=True)
        dtypes, shapes = [str(x.dtype) for x in tensors], [list(x.shape) for x in tensors]
        return {"names": names, "dtypes": dtypes, "shapes": shapes}


@contextmanager
def running_trainer(size):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-m", "tests.updates.trainer", str(size)]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes) as process:
        try:
            yield Trainer(process, size)
        finally:
            process.kill()


def main(size):
    timeout = timedelta(seconds=300)
    store = dist.TCPStore("127.0.0.1", 0, size, True, timeout, wait_for_workers=False)
    print(store.port, flush=True)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # its own ranks'
    group, _ = dist.distributed_c10d._new_process_group_helper(
        size, 0, [], "gloo", dist.PrefixStore(GROUP, store), group_name=GROUP, timeout=timeout
    )
    dist.distributed_c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(size)}
    for line in sys.stdin:
        for _, x in sorted(load_file(line.strip()).items()):
            dist.broadcast(x, 0, group=group)


if __name__ == "__main__":
    main(int(sys.argv[1]))
