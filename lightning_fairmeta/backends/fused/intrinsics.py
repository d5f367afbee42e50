"""Two operations that the kernel needs and Numba lacks."""

from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic

# Numba supplies each function's first argument, so its callers see another signature.
_intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = intrinsic
_SYMBOLS = {types.float32: "fairmeta_sgemm", types.float64: "fairmeta_dgemm"}
for _symbol in _SYMBOLS.values():
    # Linked by name, since an address inside the compiled code would keep it out of the cache.
    binding.add_symbol(_symbol, get_cython_function_address("scipy.linalg.cython_blas", _symbol[-5:]))


@_intrinsic
def gemm(_: Any, flips: Any, sizes: Any, alpha: Any, a: Any, b: Any, beta: Any, c: Any, strides: Any) -> Any:
    """Set ``c = alpha * a @ b + beta * c``, for matrices stored row by row in flat arrays.

    ``flips`` says which of a and b are transposed first. ``sizes`` is c's rows and columns and the inner size,
    and ``strides`` the distance between two rows of a, b and c as they are stored. This is SciPy's BLAS;
    ``numpy.dot`` can neither add to its output nor take a stride.
    """
    dtype = c.dtype
    flags, triple = types.UniTuple(types.boolean, 2), types.UniTuple(types.int64, 3)
    signature = types.void(flags, triple, dtype, a, b, dtype, c, triple)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        def pointer(value: Any) -> Any:
            return cgutils.alloca_once_value(builder, value)

        def letter(flag: Any) -> Any:
            return pointer(builder.select(flag, *(ir.IntType(8)(ord(letter)) for letter in "TN")))

        def integers(packed: Any) -> list[Any]:
            return [pointer(builder.trunc(size, ir.IntType(32))) for size in cgutils.unpack_tuple(builder, packed)]

        flip_a, flip_b = map(letter, cgutils.unpack_tuple(builder, values[0]))
        (rows, columns, inner), (stride_a, stride_b, stride_c) = integers(values[1]), integers(values[7])
        left, right, out = (context.make_array(signature.args[i])(context, builder, values[i]).data for i in (3, 4, 6))
        # BLAS stores column by column, so it is asked for the transpose: b.T @ a.T.
        arguments = [flip_b, flip_a, columns, rows, inner, pointer(values[2]), right, stride_b, left, stride_a]
        arguments += [pointer(values[5]), out, stride_c]
        kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, _SYMBOLS[dtype]), arguments)
        return context.get_dummy_value()

    return signature, generate


@_intrinsic
def span(_: Any, array: Any, start: Any, count: Any) -> Any:
    """Give ``array[start : start + count]`` without holding a reference to it, which would cost an atomic count."""
    signature = array(array, types.int64, types.int64)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        whole, part = (
            context.make_array(array)(context, builder, values[0]),
            context.make_array(array)(context, builder),
        )
        data = builder.gep(whole.data, [values[1]])
        context.populate_array(
            part, data=data, shape=[values[2]], strides=whole.strides, itemsize=whole.itemsize, meminfo=None
        )
        return part._getvalue()  # noqa: SLF001 (Numba)

    return signature, generate
