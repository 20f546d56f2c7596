"""Real gloo ranks on loopback. A pool of them lives for many tests, and each test's body runs on every rank."""

import importlib.util
import multiprocessing
import os
import socket
import subprocess
import sys
import traceback
import warnings
from contextlib import contextmanager
from functools import cache, partial, wraps
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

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


def through_the_host(collective, written):
    """gloo cannot carry a simulated device's tensors."""

    @wraps(collective)
    def run(*args, **kwargs):
        if not isinstance(args[0], torch.Tensor) or args[0].is_cpu:
            return collective(*args, **kwargs)
        copies = [x.cpu() if isinstance(x, torch.Tensor) else x for x in args]
        if (work := collective(*copies, **kwargs)) is not None:
            work.wait()
        args[written].copy_(copies[written])
        return work

    return run


def _gather_on_the_host(stock, targets, tensor, **options):
    stock(copies := [x.cpu() for x in targets], tensor.cpu(), **options)
    for target, copy in zip(targets, copies, strict=True):
        target.copy_(copy)


def start_simulated():
    import abreast

    import simdevices  # noqa: F401

    os.environ.update(RANK=os.environ["LOCAL_RANK"], LOCAL_WORLD_SIZE="2")
    dist.init_process_group("gloo")
    dist.all_reduce, dist.broadcast = through_the_host(dist.all_reduce, 0), through_the_host(dist.broadcast, 0)
    dist.all_gather = partial(_gather_on_the_host, dist.all_gather)
    abreast._torch.all_gather_single = through_the_host(abreast._torch.all_gather_single, 0)


def simulated_pool():
    """Two ranks with simulated devices."""
    pool = Pool(2, RANK="")  # With no RANK it starts no job, so that the devices can be added first.
    pool.run(__file__, "start_simulated", {})
    return pool


@contextmanager
def one_order_on_all_ranks():
    """gloo forgives ranks that interleave two groups differently, or start one while another is busy. NCCL hangs."""
    from abreast import _torch

    log, busy = [], set()

    def logged(stock):
        def collective(tensor, *args, group, **kwargs):
            assert {name for name, _ in busy} <= {group.group_name}
            log.append((group.group_name, tensor.numel()))
            if (work := stock(tensor, *args, group=group, **kwargs)) is None:
                return None
            busy.add(entry := (group.group_name, len(log)))
            return mock.Mock(wait=lambda: (work.wait(), busy.discard(entry)))

        return collective

    with (
        mock.patch.object(dist, "all_reduce", logged(dist.all_reduce)),
        mock.patch.object(_torch, "all_gather_single", logged(_torch.all_gather_single)),
        mock.patch.object(torch.Tensor, "is_cpu", False),  # So that no path is for CPUs alone.
    ):
        yield log
    assert on_every_rank(log) == [log] * dist.get_world_size()
