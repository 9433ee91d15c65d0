"""A pretend CUDA device with real numbers: `with pretend_cuda() as gpu: rollgrad.train(..., model={"device": "cuda"})`.

Tensors stay on the CPU, and each storage is tagged with where it would be. The device refuses what CUDA refuses: mixed
devices, a host sync during a graph's capture. It also refuses what CUDA lets pass in silence: reading a non-blocking
copy before it has arrived. A graph replays the recorded calls on the recorded tensors, and runs no Python of the model.

It sees the calls that Python makes in one thread, and not those inside torch's C++, such as most backward formulas. It
has no real kernels, no concurrency between streams and no NCCL, and autocast follows the CPU's rules.
"""

import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial, partialmethod, wraps
from inspect import signature
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.overrides import TorchFunctionMode

from rollgrad.engines.builtin.paged_attention import flash_agrees
from rollgrad.head import torch_kernels
from rollgrad.models.attention import varlen
from rollgrad.models.patches.compiled_layers import shared_compiler

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
needs_paged_flash = pytest.mark.skipif("block_table" not in signature(varlen_attn).parameters, reason="torch 2.12")

# The host needs their values, or the size of their result depends on values.
_SYNCING = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "__contains__", "__format__", "__repr__"}
_SYNCING |= {"equal", "allclose", "nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}
_METADATA = {"device", "_parse_to", "_has_compatible_shallow_copy_type", "untyped_storage", "data_ptr", "__hash__"}
_METADATA |= {"__len__", "size", "dim", "numel", "stride", "element_size", "is_floating_point", "is_contiguous"}
_MOVING = {"to", "cpu", "cuda", "type_as", "as_tensor", "tensor", "new_tensor"}


class _Memory:
    """The tag of a storage, which lives as long as the storage does."""

    def __init__(self, gpu=None, size=0):
        self.gpu, self.size, self.pinned = gpu, 0, False
        self.arrives = 0  # if a non-blocking copy from the device fills it: that copy's number
        self.resize(size)

    def resize(self, size):
        if self.gpu:
            self.gpu.bytes += size - self.size
            self.gpu.peak_bytes = max(self.gpu.peak_bytes, self.gpu.bytes)
        self.size = size

    def __del__(self):
        self.resize(0)


def _resize_storage(storage, resize, size):
    if hasattr(storage, "memory"):
        storage.memory.resize(size)
    return resize(storage, size)


class PretendCuda(TorchFunctionMode):
    def __init__(self, memory):
        super().__init__()
        self.memory = memory  # what it reports as its size
        self.bytes = self.peak_bytes = 0  # of the storages on the device that Python has seen
        self.syncs = Counter()  # by "file:function what", of the innermost frame in rollgrad
        self.calls = Counter()  # of torch's functions on the device, by name, and of "replay" and "compiled"
        self.operations = Counter()  # those calls that launch a kernel, so not views, by name
        self.captures = []  # the stream and the pool of each finished one
        self.compilations = []  # the name of the function, each time that one is traced
        self.recording = None  # the calls of the capture under way
        self.copies = self.arrived = 0  # non-blocking copies to the host: how many were started, and waited for
        self._in_backward = False

    def holds(self, tensor):
        """Whether the tensor is on the device."""
        with torch._C.DisableTorchFunction():
            return self._holds(tensor)

    def sync(self, what, up_to=None):
        self._refuse_in_capture(what)
        self.syncs[f"{_site()} {what}"] += 1
        self.arrived = self.copies if up_to is None else max(self.arrived, up_to)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if stand_ins := [kind for kind in types if not issubclass(kind, torch.Tensor)]:
            with self:  # a device sees the operations that it turns into
                return stand_ins[0].__torch_function__(func, types, args, kwargs)
        if name in _METADATA:
            return func(*args, **kwargs)
        if name in ("__get__", "__set__"):
            return self._attribute(func, *args)
        if name in ("backward", "grad", "__deepcopy__"):
            return self._tag(func(*args, **kwargs), self._holds(_tensors(args)[0]))
        if name == "is_pinned":
            return getattr(_memory(args[0]), "pinned", False)
        if name == "record_stream":
            return None
        if name == "pin_memory":
            if self._holds(args[0]):
                raise RuntimeError(f"only CPU tensors can be pinned, at {_site()}")
            return self._pin(args[0] if getattr(_memory(args[0]), "pinned", False) else args[0].clone())
        if kwargs.pop("pin_memory", False):
            return self._pin(self.__torch_function__(func, types, args, kwargs))
        if name == "copy_":
            self._transfer(args[1], args[0], kwargs.get("non_blocking", args[2:] == (True,)))
            self.operations[name] += self._holds(args[0])
            return self._run(func, args, kwargs)
        devices = [x for x in (*args[1:], kwargs.get("device")) if _is_device(x)]
        if devices or name in _MOVING:
            result = self._place(func, name, args, kwargs, torch.device(devices[0]) if devices else None)
            return self._count(name, result, _tensors(args))
        return self.launch(func, name, args, kwargs)

    def launch(self, func, name, args, kwargs):
        """Runs an operation where its operands are."""
        tensors = _tensors((args, tuple(kwargs.values())))
        hosts = [tensor for tensor in tensors if not self._holds(tensor)]
        self._check_arrived(hosts)
        if len(hosts) == len(tensors):
            return self._tag(func(*args, **kwargs), False)
        self.calls[name] += 1
        if name in ("numpy", "__array__"):
            raise TypeError(f"can't convert cuda:0 device type tensor to numpy, at {_site()}")
        in_place = (name.endswith("_") and not name.endswith("__")) or name in ("__iadd__", "__isub__", "__imul__")
        if name in ("__getitem__", "__setitem__"):
            self._index(*args)
        elif any(tensor.ndim or (in_place and tensor is args[0]) for tensor in hosts):
            raise _mixed_devices(name)
        elif _syncs(name, args, kwargs):
            self.sync(name)
        result = self._tag(self._run(_cuda_only(func, name, kwargs), args, kwargs), True)
        self.operations[name] += in_place or name == "__setitem__"
        return self._count(name, result, tensors)

    def _count(self, name, result, operands):
        new = [x for x in _tensors((result,)) if self._holds(x) and all(_memory(x) is not _memory(y) for y in operands)]
        self.operations[name] += any(x.numel() for x in new) and "empty" not in name
        return result

    def _attribute(self, func, tensor, *value):
        field = getattr(func.__self__, "__name__", "")
        if field in ("device", "is_cuda", "is_cpu") and self._holds(tensor):
            return {"device": CUDA, "is_cuda": True, "is_cpu": False}[field]
        if field in ("grad", "_grad") and _tensors(value) and self._holds(tensor) != self._holds(value[0]):
            raise _mixed_devices("grad")
        result = func(tensor, *value)
        return self._tag(result, self._holds(tensor)) if isinstance(result, Tensor) else result

    def _place(self, func, name, args, kwargs, device):
        """Makes a tensor on a device, or moves one there."""
        tensors = _tensors(args)
        if device is not None:
            to_device = device.type == "cuda"
        else:
            to_device = name == "cuda" or (name != "cpu" and bool(tensors) and self._holds(tensors[-1]))
        args = tuple(CPU if _is_device(x) and to_device else x for x in args)
        if to_device and _is_device(kwargs.get("device")):
            kwargs["device"] = CPU
        result = args[0] if name == "cuda" else self._run(func, args, kwargs)
        if name not in _MOVING or result.is_meta:
            return self._tag(result, to_device)
        source = args[name == "new_tensor"]
        if not isinstance(source, Tensor):
            if to_device:
                self.sync("copy")
        elif self._holds(source) != to_device:
            non_blocking = kwargs.get("non_blocking", any(x is True for x in args))
            result = self._tag(result.clone(), to_device)
            self._transfer(source, self._pin(result) if non_blocking and not to_device else result, non_blocking)
        return self._tag(result, to_device)

    def _transfer(self, source, destination, non_blocking):
        if not isinstance(source, Tensor):
            return
        if self._holds(source) == self._holds(destination):
            self._check_arrived([source, destination])
        elif non_blocking and self._holds(destination):  # in the stream's order, so after any copy that fills it
            self._refuse_in_capture("a copy from the host")
        elif non_blocking and getattr(_memory(destination), "pinned", False):
            self.copies += 1
            _memory(destination).arrives = self.copies
        else:
            self.sync("copy")

    def _index(self, tensor, index, *value):
        parts = index if isinstance(index, tuple) else (index,)
        arrays = [x for x in parts if isinstance(x, list | range) or (isinstance(x, Tensor) and x.ndim)]
        on_device = [isinstance(x, Tensor) and self._holds(x) for x in arrays]
        masked = any(getattr(x, "dtype", None) == torch.bool for x in arrays)
        scalar = bool(value) and not (isinstance(value[0], Tensor) and (value[0].ndim or self._holds(value[0])))
        crosses = bool(value) and not scalar and self._holds(value[0]) != self._holds(tensor)
        if (any(on_device) and not self._holds(tensor)) or (arrays and crosses):
            raise _mixed_devices("indexing")
        if crosses or not all(on_device) or (scalar and arrays and not masked):
            self.sync("copy")
        elif (masked and not scalar) or any(isinstance(x, Tensor) and not x.ndim and self._holds(x) for x in parts):
            self.sync("indexing")

    def _run(self, func, args, kwargs):
        result = func(*args, **kwargs)
        if self.recording is not None:
            self.recording.append((func, args, kwargs, torch.is_autocast_enabled("cpu"), result))
        return result

    def _holds(self, tensor):
        if _is_wrapper(tensor):
            return vars(tensor).get("on_device", self._in_backward)
        memory = _memory(tensor)
        # Autograd's own results are not tagged until Python sees them.
        return self._in_backward if memory is None else memory.gpu is not None

    def _tag(self, result, on_device):
        for tensor in _tensors((result,)):
            if _is_wrapper(tensor):
                # A view of one is made below this mode, where its device reads as the CPU.
                vars(tensor)["on_device"] = on_device or vars(tensor).get("on_device", False)
            elif _has_storage(tensor) and not hasattr(storage := _storage(tensor), "memory"):
                storage.memory = _Memory(self if on_device else None, storage.nbytes())
        return result

    def _pin(self, tensor):
        _memory(self._tag(tensor, False)).pinned = True
        return tensor

    def _check_arrived(self, tensors):
        if self.arrived < self.copies and any(getattr(_memory(x), "arrives", 0) > self.arrived for x in tensors):
            raise RuntimeError(f"a non-blocking copy to the host is used before it has arrived, at {_site()}")

    def _refuse_in_capture(self, what):
        if self.recording is not None:
            raise RuntimeError(f"{what} at {_site()}: operation not permitted when stream is capturing")

    def run_backward(self, engine, outputs, *args, **kwargs):
        """Turns the mode on again, for custom backward functions and recomputed layers."""
        with mock.patch.object(self, "_in_backward", any(map(self._holds, _tensors(outputs)))), self:
            return engine(outputs, *args, **kwargs)

    def make_wrapper(self, make, *args, device=None, **kwargs):
        """For a tensor subclass with no memory of its own, which torch makes without asking the mode."""
        if device is None:  # torch's own subclasses pass it by position
            return make(*args, **kwargs)
        on_device = device == CUDA
        return self._tag(make(*args, device=CPU if on_device else device, **kwargs), on_device)

    def kernel(self, name, function):
        """`function` as one operation on the device, whose inside is not watched."""

        def run(*args, **kwargs):
            with torch._C.DisableTorchFunction():
                return self.launch(function, name, args, kwargs)

        return run


def _site():
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("rollgrad."):
        frame = frame.f_back
    return f"{frame.f_globals['__name__'].removeprefix('rollgrad.')}:{frame.f_code.co_name}" if frame else "outside"


def _mixed_devices(name):
    return RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu: {name} at {_site()}")


def _tensors(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple | list):
            found += _tensors(value)
    return found


def _is_wrapper(tensor):
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def _has_storage(tensor):
    return not _is_wrapper(tensor) and tensor.layout == torch.strided and not tensor.is_meta


def _storage(tensor):
    while torch._C._functorch.is_batchedtensor(tensor):  # under vmap, as when transformers builds a custom mask
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def _memory(tensor):
    return getattr(_storage(tensor), "memory", None) if _has_storage(tensor) else None


def _is_device(value):
    return isinstance(value, torch.device) or (isinstance(value, str) and value in ("cpu", "cuda", "cuda:0", "meta"))


def _syncs(name, args, kwargs):
    if name == "repeat_interleave":
        repeats = kwargs.get("repeats", args[:2][-1])
        return isinstance(repeats, Tensor) and kwargs.get("output_size") is None
    if name.startswith(("grouped_mm", "_grouped_mm")):  # all but the bfloat16 kernel loop over the groups on the host
        return "fallback" in name or args[0].dtype != torch.bfloat16
    return name in _SYNCING or (name == "where" and len(args) + len(kwargs) == 1)


def _cuda_only(func, name, kwargs):
    """Stands in for the forms of an operation that the CPU lacks."""
    if name == "histc":
        return lambda values, *args, **kwargs: func(values.float(), *args, **kwargs).to(values.dtype)
    if name not in ("mm", "addmm", "bmm") or "out_dtype" not in kwargs:
        return func

    def widened(*operands, out_dtype, **kwargs):
        if not operands[-1].dtype == operands[-2].dtype == torch.bfloat16:
            raise RuntimeError(f"{name} with out_dtype needs two bfloat16 matrices, at {_site()}")
        with torch.autocast("cpu", enabled=False):
            return func(*(x.to(out_dtype) for x in operands), **kwargs)

    return widened


def varlen_by_its_documentation(*args, **kwargs):
    # Torch's own function runs on meta tensors, and refuses whatever arguments this version of it would.
    varlen_attn(*(x.to("meta") if torch.is_tensor(x) else x for x in args), **kwargs)
    call = signature(varlen_attn).bind(*args, **kwargs)
    call.apply_defaults()
    query, key, value, cu_q, cu_k, max_q, max_k = call.args
    scale, window_size, table = call.kwargs["scale"], call.kwargs["window_size"], call.kwargs.get("block_table")
    assert (max_q, max_k, window_size[1]) == (cu_q.diff().max(), cu_k.diff().max(), 0)
    if table is None:
        keys_and_values = [(key[start:end], value[start:end]) for start, end in pairwise(cu_k)]
    else:
        pairs = zip(table, call.kwargs["seqused_k"], strict=True)
        keys_and_values = [[x[pages].flatten(0, 1)[:length] for x in (key, value)] for pages, length in pairs]
    outputs, lses = [], []
    for (start, end), own in zip(pairwise(cu_q), keys_and_values, strict=True):
        q, k, v = (x.transpose(0, 1) for x in (query[start:end], *own))
        back = torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None] - torch.arange(k.shape[1])
        mask = (back >= 0) & ((back <= window_size[0]) | (window_size[0] < 0))
        outputs.append(F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True).transpose(0, 1))
        if call.kwargs["return_aux"]:
            scores = q.double() @ k.double().repeat_interleave(len(q) // len(k), 0).mT * scale
            lses.append(scores.where(mask, -torch.inf).logsumexp(2).float())
    return (torch.cat(outputs), torch.cat(lses, dim=1)) if lses else torch.cat(outputs)


def _flash_attention(query, key, value, cu_q, cu_k, *args, **kwargs):
    if not query.dtype == key.dtype == value.dtype == torch.bfloat16 or query.shape[2] % 8:
        raise RuntimeError("FlashAttention needs 16-bit operands, and a head size that is a multiple of 8")
    if (table := kwargs.get("block_table")) is not None:  # the checks of FlashAttention 2's `mha_varlen_fwd`
        if any(x.dtype != torch.int32 or not x.is_contiguous() for x in (table, cu_q, cu_k, kwargs["seqused_k"])):
            raise RuntimeError("FlashAttention needs contiguous int32 metadata")
        if key.shape[1] % 256 or key.stride(3) != 1 or value.stride(3) != 1:
            raise RuntimeError("FlashAttention needs pages of a multiple of 256 tokens, with contiguous heads")
    return varlen_by_its_documentation(query, key, value, cu_q, cu_k, *args, **kwargs)


def _with_signature_of(real, stand_in):
    """The stand-in, refusing the arguments that the real function or the real class's methods would."""
    if isinstance(stand_in, type):
        for name, method in list(vars(stand_in).items()):
            if callable(method):
                setattr(stand_in, name, _with_signature_of(getattr(real, name), method))
        return stand_in
    bind = signature(real).bind

    @wraps(real)
    def checked(*args, **kwargs):
        bind(*args, **kwargs)
        return stand_in(*args, **kwargs)

    return checked


def _streams_and_graphs(gpu):
    """Stand-ins for those parts of torch.cuda. Work is done at once, so only the host ever has to wait."""

    class Event:
        copies = 0

        def __new__(cls, *args, **kwargs):
            return object.__new__(cls)

        def record(self, stream=None):
            self.copies = gpu.copies

        def wait(self, stream=None):
            pass

        def synchronize(self):
            gpu.sync("event", self.copies)

        def elapsed_time(self, end_event):
            return 1.0

    class Stream:
        def __new__(cls, *args, **kwargs):
            return object.__new__(cls)

        def wait_stream(self, stream):
            pass

        def wait_event(self, event):
            pass

        def synchronize(self):
            gpu.sync("synchronize")

    class CUDAGraph:
        def capture_begin(self, pool=None, **options):
            if streams[-1] is streams[0]:
                raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
            gpu.recording, self.memory_pool = [], pool or (0, len(gpu.captures) + 1)

        def capture_end(self):
            self.calls, gpu.recording = gpu.recording, None
            gpu.captures.append(SimpleNamespace(stream=streams[-1], pool=self.memory_pool))

        def pool(self):
            return self.memory_pool

        def replay(self):
            gpu.calls["replay"] += 1
            with torch._C.DisableTorchFunction():
                _replay(self.calls)

    streams = [Stream()]

    @contextmanager
    def on_stream(stream):
        depth = len(streams)
        streams.append(stream)
        try:
            yield
        finally:
            del streams[depth:]

    classes = {kind.__name__: kind for kind in (Event, Stream, CUDAGraph)}
    return classes | {"stream": on_stream, "current_stream": lambda device=None: streams[-1]}


@torch.no_grad()
def _replay(calls):
    for func, args, kwargs, autocast, recorded in calls:
        with torch.autocast("cpu", enabled=autocast, cache_enabled=False):
            result = func(*args, **kwargs)
        for old, new in zip(_tensors((recorded,)), _tensors((result,)), strict=True):
            if _has_storage(old) and old.data_ptr() != new.data_ptr():
                old.copy_(new)


def _compile(gpu, real, function, **options):
    """Generates no code. Given the `real` torch.compile it traces, with all of its guards and recompilations."""
    if real is None:
        gpu._refuse_in_capture("compiling")
        return gpu.kernel("compiled", function)

    def backend(graph, inputs):
        gpu._refuse_in_capture("compiling")
        gpu.compilations.append(function.__name__)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    return gpu.kernel("compiled", real(function, **(options | {"backend": backend, "options": None})))


def _is_our_call():
    """Libraries are not told that there is a device: they would remember it after the test."""
    frame = sys._getframe(1)
    while frame.f_globals["__name__"] == __name__:
        frame = frame.f_back
    return frame.f_globals["__name__"].startswith(("rollgrad", "tests", "test_"))


@contextmanager
def pretend_cuda(memory=2**33, *, trace=False):
    """With `trace`, compiled functions go through dynamo, which takes seconds."""
    gpu, autocast = PretendCuda(memory), torch.autocast.__init__
    enabled, dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
    properties = SimpleNamespace(name="a pretend device", major=9, minor=0, total_memory=memory)
    properties.memory_clock_rate, properties.memory_bus_width = 2_600_000, 5120  # transformers picks kernels by these

    def host(device_type):
        return "cpu" if device_type == "cuda" else device_type

    cuda = _streams_and_graphs(gpu) | {
        "is_available": _is_our_call,
        "device_count": lambda: int(_is_our_call()),
        "current_device": lambda: 0,
        "set_device": lambda device: None,
        "get_device_capability": lambda device=None: (9, 0),
        "get_device_name": lambda device=None: properties.name,
        "get_device_properties": lambda device=None: properties,
        "is_bf16_supported": lambda including_emulation=True: True,
        "is_current_stream_capturing": lambda: gpu.recording is not None,
        "synchronize": lambda device=None: gpu.sync("synchronize"),
        "mem_get_info": lambda device=None: (gpu.memory - gpu.bytes, gpu.memory),
        "memory_allocated": lambda device=None: gpu.bytes,
        "memory_reserved": lambda device=None: gpu.bytes,
        "max_memory_allocated": lambda device=None: gpu.peak_bytes,
        "reset_peak_memory_stats": lambda device=None: setattr(gpu, "peak_bytes", gpu.bytes),
    }
    patches = {f"torch.cuda.{name}": _with_signature_of(getattr(torch.cuda, name), new) for name, new in cuda.items()}
    patches |= {
        "torch.nn.attention.varlen.varlen_attn": _with_signature_of(
            varlen_attn, gpu.kernel("varlen_attn", _flash_attention)
        ),
        "torch.compile": _with_signature_of(torch.compile, partial(_compile, gpu, torch.compile if trace else None)),
        "torch.autograd._engine_run_backward": partial(gpu.run_backward, torch.autograd._engine_run_backward),
        "torch.Tensor._make_wrapper_subclass": partial(gpu.make_wrapper, Tensor._make_wrapper_subclass),
        "torch.UntypedStorage.resize_": partialmethod(_resize_storage, torch.UntypedStorage.resize_),
        "torch.autocast.__init__": lambda self, device_type, *a, **k: autocast(self, host(device_type), *a, **k),
        "torch.is_autocast_enabled": lambda device_type="cuda": enabled(host(device_type)),
        "torch.get_autocast_dtype": lambda device_type: dtype(host(device_type)),
        "rollgrad.head.backend.probe_triton": lambda device: torch_kernels,  # tests/head interprets the real ones
    }
    with ExitStack() as stack:
        for target, new in patches.items():
            stack.enter_context(mock.patch(target, new))
        stack.enter_context(mock.patch("torch._C._host_emptyCache", lambda: None, create=True))
        # Tensors that autograd saves in C++ have no tag, so checkpointing cannot compare their devices.
        checks = "torch.utils.checkpoint._allowed_determinism_checks_to_fns"
        stack.enter_context(mock.patch.dict(checks, default=lambda x: {"shape": x.shape, "dtype": x.dtype}))
        for remembered in (varlen.agrees, flash_agrees, shared_compiler):  # they hold for a real device only
            remembered.cache_clear()
            stack.callback(remembered.cache_clear)
        with gpu:
            yield gpu
