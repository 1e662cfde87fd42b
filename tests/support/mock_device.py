"""A torch device that computes on the CPU, but refuses what a GPU would: mixing with the CPU's tensors, and NumPy.

Registering it changes torch for the whole process, so its tests need a process of their own.
"""

import operator

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "mock"
aten = torch.ops.aten
_setup_privateuseone_for_python_backend(NAME)
DEVICE = torch.device(NAME, 0)
TAKE_CPU_INDICES = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default}


class MockTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    has_float64 = True

    def __new__(cls, inner):
        shape = {"strides": inner.stride(), "storage_offset": inner.storage_offset(), "dtype": inner.dtype}
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, device=DEVICE, **shape)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, function, kinds, args=(), kwargs=None):
        return dispatch(function, args, kwargs or {})

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, value):
        self.inner = value.inner

    def __deepcopy__(self, memo):
        copy = MockTensor(self.inner.clone())
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def numpy(self, force=False):
        assert force, "a GPU's tensor must be copied to the CPU first"
        return self.inner.numpy().copy()

    def tolist(self):
        return self.inner.tolist()


def convolution_backward(grad, x, weight, *rest):
    return aten.convolution_backward(grad, x, weight, weight.shape[:1], *rest)


ON_THE_CPU = {
    aten.convolution_overrideable.default: aten.convolution,
    aten.convolution_backward_overrideable.default: convolution_backward,
}


def dispatch(function, args, kwargs):
    tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
    own = {id(one.inner): one for one in tensors if isinstance(one, MockTensor)}
    asked = kwargs.get("device")
    foreign = [one for one in tensors if not isinstance(one, MockTensor) and one.ndim]
    if function in TAKE_CPU_INDICES and isinstance(args[0], MockTensor):
        foreign = [one for one in foreign if not any(one is index for index in args[1])]
    if foreign and own and function is not aten.copy_.default:
        raise RuntimeError(f"{function} got tensors of two devices")
    inner_args, kwargs = tree_map_only(MockTensor, lambda one: one.inner, (args, kwargs))
    on_cpu = {"device": torch.device("cpu")} if asked else {}
    result = ON_THE_CPU.get(function, function)(*inner_args, **kwargs | on_cpu)
    if (asked and asked.type != NAME) or (function is aten.copy_.default and not isinstance(args[0], MockTensor)):
        return result

    def wrapped(value):
        if not isinstance(value, torch.Tensor):
            return value
        if value.dtype == torch.float64 and not MockTensor.has_float64:
            raise TypeError(f"{function} made a tensor of float64")
        return own[id(value)] if id(value) in own and function._schema.is_mutable else MockTensor(value)

    return tree_map(wrapped, result)


FACTORIES = "empty.memory_format", "empty_strided.default", "arange.default", "arange.start", "arange.start_step"
LIBRARY = torch.library.Library("aten", "IMPL")
for name in FACTORIES:
    factory = operator.attrgetter(name)(aten)
    LIBRARY.impl(factory, lambda *args, factory=factory, **kwargs: dispatch(factory, args, kwargs), "PrivateUse1")
# `torch.tensor` copies without asking the tensor's class.
LIBRARY.impl("_copy_from", lambda source, target, *_: dispatch(aten.copy_.default, (target, source), {}), "PrivateUse1")
