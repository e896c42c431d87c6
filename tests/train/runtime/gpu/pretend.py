"""CUDA's rules of placement on a CPU, with a record of each copy and each wait.

A tensor is on the pretended GPU if its storage is marked. This says nothing of CUDA's kernels, and
does not see inside a backward pass; test_cuda.py does, on a real one.

Like Apple's GPU, a pretended MPS device refuses float64. Like cuDNN, a pretended CUDA device rounds
the inputs of convolutions and recurrent layers to TF32, if it is asked to.
"""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

GPU = torch.device("cuda", 0)
READS = {"cpu", "item", "tolist", "__bool__", "__int__", "__float__", "__index__"}
# Their results' shapes or Python values depend on the data.
WAITS = {"nonzero", "unique", "masked_select", "masked_scatter", "bincount", "equal", "allclose"}
ON_CUDNN = {"conv2d", "lstm", "gru"}
UNSEEN = {"__set__", "_has_compatible_shallow_copy_type", "_parse_to", "device"}


def marked(tensor, mark="on_gpu"):
    return getattr(tensor.untyped_storage(), mark, False)


def mark(result, name="on_gpu"):
    for tensor in filter(torch.is_tensor, tree_leaves(result)):
        setattr(tensor.untyped_storage(), name, True)
    return result


def names_gpu(value):
    return isinstance(value, str | torch.device) and str(value).startswith(("cuda", "mps"))


def to_tf32(value):
    """Rounded to a mantissa of 10 bits. The gradient passes through unchanged."""
    if not torch.is_tensor(value) or value.dtype != torch.float32:
        return value
    bits = value.detach().view(torch.int32)
    rounded = ((bits + 0x1000) & ~0x1FFF).view(torch.float32)
    return value + (rounded - value.detach())


class PretendedGPU(TorchFunctionMode):
    """`events` has ("up", bytes), ("down", bytes) and ("wait", the function's name)."""

    def __init__(self, device, tf32):
        super().__init__()
        self.events, self.tf32 = [], tf32
        self.properties = {"device": device, "is_cpu": False, "is_cuda": device.type == "cuda"}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = self.call(function, args, kwargs)
        if not self.properties["is_cuda"]:
            for tensor in filter(torch.is_tensor, tree_leaves(result)):
                if tensor.dtype == torch.float64 and marked(tensor):
                    raise TypeError("MPS has no float64")
        return result

    def call(self, function, args, kwargs):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name in UNSEEN:
            return function(*args, **kwargs)
        if kwargs.pop("pin_memory", False):
            return mark(function(*args, **kwargs), "pinned")
        if name == "__deepcopy__":
            return mark(function(*args)) if marked(args[0]) else function(*args)
        leaves = tree_leaves((args, kwargs))
        tensors = list(filter(torch.is_tensor, leaves))
        far = [tensor for tensor in tensors if marked(tensor)]
        if asked := any(map(names_gpu, leaves)):
            args, kwargs = tree_map(lambda x: "cpu" if names_gpu(x) else x, (args, kwargs))
        if not far and not asked:
            return function(*args, **kwargs)
        if name == "__get__" and function.__self__.__name__ in self.properties:
            return self.properties[function.__self__.__name__]
        if name in ("numpy", "__array__"):
            raise TypeError("a tensor on the GPU has no NumPy view")
        if name in READS:
            self.events.append(("down", args[0].nbytes))
            return args[0].clone() if name == "cpu" else function(*args, **kwargs)
        if name == "to" and not marked(args[0]):
            self.events.append(("up", args[0].nbytes))
            if not (kwargs.get("non_blocking") and marked(args[0], "pinned")):
                self.events.append(("wait", name))
            return mark(function(*args, **kwargs).clone())
        near = [tensor for tensor in tensors if tensor.ndim and not marked(tensor)]
        if near and name != "copy_":
            raise RuntimeError(f"{name} was given tensors on the CPU and on the GPU")
        by_mask = name.endswith("etitem__") and any(x.dtype == torch.bool for x in tensors[1:])
        if near or by_mask or name in WAITS or name in ("new_tensor", "tensor", "as_tensor"):
            self.events.append(("wait", name))
        if self.tf32 and name in ON_CUDNN:
            args = tree_map(to_tf32, args)
        result = function(*args, **kwargs)
        return result if name == "copy_" else mark(result)


@contextlib.contextmanager
def pretended_gpu(device=GPU, tf32=False):
    torch.optim.Adam([torch.zeros(1, requires_grad=True)]).step()  # what it imports on first use
    generator, save = torch.Generator, torch.save

    def save_as_cpu(*args):
        with torch._C.DisableTorchFunction():
            save(*args)

    def pick(name, *_):
        return device if name == device.type else torch.device("cpu")

    with (
        mock.patch("vecenv.train.run.session.pick_device", pick),
        mock.patch("vecenv.train.inference.agent.pick_device", pick),
        mock.patch(
            "torch.cuda.get_device_properties", lambda _: SimpleNamespace(total_memory=2**33)
        ),
        mock.patch("torch.Generator", lambda _="cpu": generator()),
        mock.patch("torch.save", save_as_cpu),
        PretendedGPU(device, tf32) as gpu,
    ):
        yield gpu
