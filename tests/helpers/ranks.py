"""Real gloo ranks on loopback. A pool of them lives for many tests, and each test's body runs on every rank."""

import importlib.util
import multiprocessing
import os
import socket
import subprocess
import sys
import traceback
import warnings
from functools import cache
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

ROOT = Path(__file__).parents[2]
#: Seconds that a test may take on a rank.
LIMIT = 120


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def loopback():
    """The environment that keeps gloo on this machine, with a thread for each rank."""
    return {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}


def variables(rank, size, port):
    """What torchrun would set."""
    own = dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    return loopback() | {name: str(value) for name, value in own.items()}


@cache
def _load(path):
    spec = importlib.util.spec_from_file_location(f"on_rank_{os.path.basename(path)[:-3]}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _serve(pipe, environment):
    import abreast

    from vision import declare_missing_operators

    os.environ.update(environment)
    torch.set_num_threads(1)
    declare_missing_operators()
    if environment.get("RANK"):
        abreast.DataParallel(torch.nn.Identity())  # Starts the process group.
    while task := pipe.recv():
        path, name, arguments = task
        try:
            test = getattr(_load(path), name)
            torch.manual_seed(0)
            torch.set_default_dtype(torch.float64)
            abreast._explain.report._warned.clear()
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                warnings.simplefilter("ignore", DeprecationWarning)
                warnings.filterwarnings("ignore", "`torch.jit.*` is deprecated|Sparse invariant checks are implicitly")
                test(**arguments)
            pipe.send(None)
        except BaseException as error:
            pipe.send(f"On rank {environment.get('RANK')}, {error!r}\n{traceback.format_exc()}")


class Pool:
    """`size` ranks, or with 0 a lone process. None of them has simulated devices."""

    def __init__(self, size, **environment):
        context, port = multiprocessing.get_context("forkserver"), free_port()
        context.set_forkserver_preload(["abreast", "torch._dynamo", "torch.distributed.fsdp", "pytest"])
        self.pipes, self.processes = [], []
        for own in [variables(rank, size, port) for rank in range(size)] or [{}]:
            ours, theirs = context.Pipe()
            self.pipes.append(ours)
            self.processes.append(context.Process(target=_serve, args=(theirs, own | environment)))
            self.processes[-1].start()
            theirs.close()

    def run(self, path, name, arguments, limit=LIMIT):
        """Raises at the first rank's failure, after which the pool is of no more use."""
        for pipe in self.pipes:
            pipe.send((str(path), name, arguments))
        waiting = set(self.pipes)
        while waiting:
            ready = wait(waiting, limit)
            assert ready, f"{len(waiting)} ranks did not finish in {limit} s"
            waiting -= set(ready)
            for pipe in ready:
                if (failure := pipe.recv()) is not None:
                    raise AssertionError(failure)

    def outcomes(self, path, name, arguments):
        """Each rank's traceback, or None if it passed, or "gone"."""
        for pipe in self.pipes:
            pipe.send((str(path), name, arguments))
        found = []
        for pipe in self.pipes:
            assert pipe.poll(LIMIT), f"rank {len(found)} did not finish in {LIMIT} s"
            try:
                found.append(pipe.recv())
            except EOFError:
                found.append("gone")
        return found

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        for pipe in self.pipes:
            pipe.close()


def torchrun(*arguments, **environment):
    """Starts an agent. `finished` returns its exit status and output."""
    paths = os.pathsep.join(filter(None, [str(ROOT / "examples"), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", *map(str, arguments)],
        env=os.environ | loopback() | {"PYTHONPATH": paths} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def one_node(ranks):
    return "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", f"--nproc-per-node={ranks}"


def two_nodes(*arguments, **environment):
    """Runs two agents, with a rank each."""
    common = "--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    return finished(*(torchrun(*common, f"--node-rank={node}", *arguments, **environment) for node in range(2)))


def finished(*agents):
    try:
        outputs = [agent.communicate(timeout=2 * LIMIT)[0] for agent in agents]
        return [(agent.returncode, output) for agent, output in zip(agents, outputs, strict=True)]
    finally:
        for agent in agents:
            if agent.poll() is None:
                agent.terminate()  # It then ends its ranks.
                agent.communicate()


def own(tensor, rows, dim=0):
    """This rank's rows of a whole batch, where `rows` lists how many each rank has."""
    return tensor.split(list(rows), dim)[dist.get_rank()]


def uneven(total=7, empty=False):
    """Unequal numbers of rows. If `empty`, rank 0 has none."""
    if dist.get_world_size() == 2:
        return (0, total) if empty else (2, total - 2)
    return (0, total - 2, 2) if empty else (2, total - 3, 1)


def on_every_rank(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
