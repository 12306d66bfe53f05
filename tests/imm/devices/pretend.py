"""A pretend accelerator. It computes on the CPU, and refuses what CUDA or MPS would.

That is tensors on two devices in one operation, a CPU generator, and float64. It also counts the times that a real
one would make the host wait. Autocast, cuDNN's rules, fused recurrent cells and CUDA graphs are beyond it.

Importing this registers a backend for good, so it needs a process of its own.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("pretend")
torch.pretend.get_amp_supported_dtype = lambda: [torch.bfloat16]
torch.pretend.get_rng_state = torch.pretend.set_rng_state = lambda *_: None
# `torch.tensor(data, device=...)` then moves its result by an operation that the mode sees.
torch._C._set_only_lift_cpu_tensors(True)
torch.autograd.set_multithreading_enabled(False)


def _deep_copy(tensor, memo, usual=torch.Tensor.__deepcopy__):
    return usual(tensor, memo) if tensor.is_cpu else tensor.detach().clone()


torch.Tensor.__deepcopy__ = _deep_copy

DEVICE, HOST, aten = torch.device("pretend:0"), torch.device("cpu"), torch.ops.aten
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
READS_VALUES = (aten._local_scalar_dense, aten.nonzero, aten._unique2, aten.equal, aten.masked_select, aten.bincount)


def _laid_out(tensor, like):
    """Point the tensor at the other's memory, on its own device."""
    memory = like.untyped_storage()
    view = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), tensor.device, memory.nbytes())
    view.keeps_alive = memory
    layout = like.storage_offset(), like.shape, like.stride()
    return aten.set_.source_Storage_storage_offset._op_dk(torch.DispatchKey.CPU, tensor, view, *layout)


def _seen_from(device, tensor):
    if device == HOST:
        return _laid_out(torch.empty(0, dtype=tensor.dtype), tensor)
    return _laid_out(torch._C._acc.create_empty_tensor((0,), tensor.dtype), tensor)


class Pretend(TorchDispatchMode):
    waits = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
        reads_device = any(one.device == DEVICE for one in tensors)
        target = kwargs.get("device")
        writes_device = target.type == DEVICE.type if target else reads_device
        if not (reads_device or writes_device):
            return operation(*args, **kwargs)
        self._check(operation.overloadpacket, args, kwargs, tensors, writes_device)
        if kwargs.get("generator"):
            raise RuntimeError(f"{operation} takes a CPU generator")
        if torch.Tag.inplace_view in operation.tags:
            return _laid_out(args[0], operation(_seen_from(HOST, args[0]), *args[1:], **kwargs))
        originals = {}

        def lowered(tensor):
            own = tensor if tensor.is_cpu else _seen_from(HOST, tensor)
            originals[id(own)] = tensor
            return own

        def raised(tensor):
            if operation._schema.is_mutable and id(tensor) in originals:
                return originals[id(tensor)]
            if writes_device and tensor.dtype == torch.float64:
                raise TypeError(f"{operation} makes float64, which MPS lacks")
            return _seen_from(DEVICE, tensor) if writes_device else tensor

        args, kwargs = tree_map_only(torch.Tensor, lowered, (args, kwargs | ({"device": HOST} if target else {})))
        return tree_map_only(torch.Tensor, raised, operation(*args, **kwargs))

    def _check(self, name, args, kwargs, tensors, writes_device):
        from_host = [one for one in tensors if one.is_cpu and one.ndim]
        if name in INDEXING:
            masked = any(one is not None and one.dtype == torch.bool for one in args[1])
            self.waits += bool(masked or from_host)
            # A device's tensor may take indices from the host, but not the other way round.
            from_host = [one for one in (args[0], *args[2:3]) if one.is_cpu and one.ndim]
        if name in (aten.copy_, aten._to_copy):
            crosses = from_host or not writes_device or args[0].is_cpu
            self.waits += bool(crosses and not kwargs.get("non_blocking"))
        elif from_host and not all(one.is_cpu for one in tensors):
            raise RuntimeError(f"{name} takes tensors on two devices")
        self.waits += name in READS_VALUES
