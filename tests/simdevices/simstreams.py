"""CUDA's rules for streams, which the simulated devices need not obey, since they run everything at once.

`Streams` logs the stream of each kernel, copy and event. `faults` then lists what would be a race on a GPU: two uses of
some memory, one of them a write, with nothing to order them; or a use on another stream than the one that allocated the
memory, of which the allocator was not told.
"""

from collections import defaultdict, namedtuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

#: It begins `after` some streams or events, and `holds` some until it ends. A stream is (device, number).
Step = namedtuple("Step", "op after holds nbytes flops uses", defaults=(0, 0, ()))
Use = namedtuple("Use", "storage start end writes")


def _name(stream):
    return str(stream.device), stream.stream_id


def _tensors(values):
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


class Streams(TorchDispatchMode):
    """With `checks`, it keeps all memory alive, so that no address stands for two tensors."""

    def __init__(self, checks=True):
        super().__init__()
        self.steps, self._checks, self._kept, self._owners = [], checks, [], defaultdict(set)

    def __enter__(self):
        steps = self.steps

        class Event(torch.Event):
            def record(self, stream):
                self.name = object()
                steps.append(Step("record", [_name(stream)], [self.name]))

            def wait(self, stream):
                steps.append(Step("wait", [self.name, _name(stream)], [_name(stream)]))

        self._patch = mock.patch.object(torch, "Event", Event)
        self._patch.start()
        return super().__enter__()

    def __exit__(self, *exception):
        self._patch.stop()
        return super().__exit__(*exception)

    def _use(self, x, writes):
        self._kept.append(storage := x.untyped_storage())
        span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        return Use((str(x.device), storage.data_ptr()), x.data_ptr(), x.data_ptr() + span * x.element_size(), writes)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if name == "record_stream":
            self._owners[str(args[0].device), args[0].untyped_storage().data_ptr()].add(_name(args[1]))
            return None
        result = func(*args, **kwargs)
        read, made = [] if "empty" in name else _tensors((args, kwargs)), _tensors(result)
        devices = dict.fromkeys(x.device for x in (*read, *made) if x.device.type == "sim")
        if func.is_view or name == "_unsafe_view" or not devices:
            return result
        streams, in_place = [_name(torch.accelerator.current_stream(device)) for device in devices], name.endswith("_")
        in_place |= (is_collective := name.startswith("nccl_"))
        written, uses = _tensors(args[0]) if in_place else made, []
        if is_collective:
            written = written[1:]
        if self._checks:
            uses = [
                self._use(x, own) for own in (False, True) for x in (written if own else read) if x.numel() and x.is_sim
            ]
            for use in uses if not in_place else ():
                if use.writes:
                    self._owners[use.storage] |= {each for each in streams if each[0] == use.storage[0]}
        if "empty" in name:
            if self._checks:  # The memory may be in use until now, on the stream that allocates it.
                self.steps.append(Step(name, streams, streams, uses=uses))
        elif is_collective:  # It goes round a ring in parts, so all links are busy at once.
            self.steps.append(Step("collective", streams, streams, written[0].nbytes, 0, uses))
        elif len({x.device for x in (*read, *written)}) > 1 and name in ("copy_", "_to_copy"):
            self.steps.append(Step("copy", streams, streams, written[0].nbytes, 0, uses))
        else:
            count = flop_registry.get(func.overloadpacket)
            flops = count(*args, **kwargs, out_val=result) if count else 0
            self.steps.append(Step(name, streams, streams, sum(x.nbytes for x in (*read, *written)), flops, uses))
        return result

    def faults(self):
        found, earlier = [], defaultdict(list)
        follows = defaultdict(int)  # For a stream or event, a bit for each step that it comes after.
        for number, step in enumerate(self.steps):
            known = 1 << number
            for each in step.after:
                known |= follows[each]
            follows.update(dict.fromkeys(step.holds, known))
            for use in step.uses:
                for other, at in earlier[use.storage]:
                    clash = (use.writes or other.writes) and use.start < other.end and other.start < use.end
                    if clash and not known >> at & 1:
                        found.append(f"{step.op} races with {self.steps[at].op} on {use.storage[0]}")
                earlier[use.storage].append((use, number))
                stream = next(each for each in step.holds if each[0] == use.storage[0])
                if stream not in (self._owners.get(use.storage) or {(stream[0], 0)}):
                    found.append(f"{step.op} uses memory on {stream[0]} that another stream may reuse")
        return found
