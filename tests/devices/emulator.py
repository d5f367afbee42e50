"""An accelerator for a machine that has none. Its tensors hold real numbers, and keep CUDA's rules.

They do not mix with the CPU's or turn into arrays, and each time that the host would wait for one is counted. Importing
this registers the device for the rest of the process. It cannot show autocast, NCCL, graph capture or speed.
"""

from dataclasses import dataclass

import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten
CPU = torch.device("cpu")


@dataclass
class Hardware:
    has_float64: bool = True
    free_bytes: int = 2**30
    waits: int = 0


hardware = Hardware()


class Module(_DummyBackendModule):
    """What ``torch.cuda`` is to a GPU."""

    def mem_get_info(self, device=None):
        return hardware.free_bytes, 2**30

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


_setup_privateuseone_for_python_backend("emulated", backend_module=Module())
torch.autograd.set_multithreading_enabled(False)
torch.__future__.set_overwrite_module_params_on_conversion(True)
DEVICE = torch.device("emulated", 0)
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
COPYING = (aten.copy_, aten._to_copy, aten._foreach_copy_)
WAITING = (aten._local_scalar_dense, aten.nonzero, aten.equal, aten._unique2, aten.masked_select, aten.bincount)


class Emulated(torch.Tensor):
    """A tensor of the device, whose numbers are in ``host``."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        if host.dtype == torch.float64 and not hardware.has_float64:
            raise TypeError("Cannot convert a tensor to float64, which this device does not support.")
        self = cls._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=DEVICE
        )
        self.host = host
        return self

    def __repr__(self):
        return f"Emulated({self.host!r})"

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {DEVICE} device type tensor to numpy.")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.detach().cpu().tolist()

    def data_ptr(self):
        return self.host.data_ptr()

    def __deepcopy__(self, memo):
        twin = Emulated(self.host.clone()).requires_grad_(self.requires_grad)
        vars(twin).update(vars(self) | {"host": twin.host})
        return twin

    def __reduce_ex__(self, protocol):
        return self.host.clone().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        # In inference mode, composite operations arrive whole.
        if operation._can_decompose() and (whole := operation.decompose(*args, **kwargs)) is not NotImplemented:
            return whole
        check_devices(operation, args, kwargs)
        leaves = torch.device(kwargs.get("device") or DEVICE).type != DEVICE.type
        hardware.waits += leaves or waits(operation, args)
        if "device" in kwargs:
            kwargs["device"] = CPU
        given = {id(getattr(own, "host", own)): own for own in tensors_in(args, kwargs)}
        host_args, host_kwargs = map_tensors(lambda own: getattr(own, "host", own), (args, kwargs))

        def returned(host):
            if operation._schema.is_mutable and id(host) in given:
                if (own := given[id(host)]).shape != host.shape or own.stride() != host.stride():
                    with no_dispatch():
                        own.data = cls(host)
                return own
            with torch.inference_mode(args[0].is_inference() if operation.is_view else host.is_inference()):
                return host if leaves else cls(host)

        return map_tensors(returned, operation(*host_args, **host_kwargs))


def map_tensors(change, value):
    """Operations nest only these three containers, for which torch's general pytree is slow."""
    if (kind := type(value)) is list or kind is tuple:
        return kind([map_tensors(change, part) for part in value])
    if kind is dict:
        return {name: map_tensors(change, part) for name, part in value.items()}
    return change(value) if isinstance(value, torch.Tensor) else value


def tensors_in(*values):
    found = []
    map_tensors(found.append, values)
    return found


def check_devices(operation, args, kwargs):
    """The CPU may give single numbers, indices, and the source or target of a copy."""
    if operation.overloadpacket in COPYING:
        return
    checked = (args[0], args[2:]) if operation.overloadpacket in INDEXING else args
    first = operation._schema.arguments[0].alias_info
    written = args[0] if first and first.is_write else None
    if any(own.is_cpu and (own.ndim or own is written) for own in tensors_in(checked, kwargs)):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got cpu and {DEVICE}.")


def waits(operation, args):
    if operation.overloadpacket in INDEXING:
        return any(index.dtype == torch.bool and not index.is_cpu for index in tensors_in(args[1]))
    return operation.overloadpacket in WAITING or (operation.overloadpacket is aten.copy_ and args[0].is_cpu)


def making(operation):
    return lambda *args, **kwargs: Emulated(operation(*args, **kwargs | {"device": CPU, "pin_memory": False}))


def copy_from(source, target, non_blocking=False):
    getattr(target, "host", target).copy_(getattr(source, "host", source))
    return target


kernels = torch.library.Library("aten", "IMPL")
for maker in (aten.empty.memory_format, aten.empty_strided.default, aten.eye.default, aten.eye.m):
    kernels.impl(maker, making(maker), "PrivateUse1")
for maker in (aten.arange.default, aten.arange.start, aten.arange.start_step):
    kernels.impl(maker, making(maker), "PrivateUse1")
kernels.impl("_efficientzerotensor", making(aten.zeros.default), "PrivateUse1")
kernels.impl("_copy_from", copy_from, "PrivateUse1")
