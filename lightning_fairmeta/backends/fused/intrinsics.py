"""The operations that the kernel needs and Numba lacks."""

import sys
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic

from lightning_fairmeta.backends.fused import products

# Numba supplies each function's first argument, so its callers see another signature.
_intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = intrinsic
_SYMBOLS = {types.float32: "fairmeta_sgemm", types.float64: "fairmeta_dgemm"}
for _symbol in _SYMBOLS.values():
    # Linked by name, since an address inside the compiled code would keep it out of the cache.
    binding.add_symbol(_symbol, get_cython_function_address("scipy.linalg.cython_blas", _symbol[-5:]))
_TRIPLE = types.UniTuple(types.int64, 3)
# With up to so many values, b stays in the processor's nearest caches, and its transpose fits on the stack.
_SMALL = 5000


def _operands(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    """Unpack the arguments of `gemm`: tuples to lists, and arrays to their addresses."""
    return [
        context.make_array(kind)(context, builder, value).data
        if isinstance(kind, types.Array)
        else cgutils.unpack_tuple(builder, value)
        if isinstance(kind, types.BaseTuple)
        else value
        for kind, value in zip(signature.args, values, strict=True)
    ]


@_intrinsic
def gemm(_: Any, flips: Any, sizes: Any, alpha: Any, a: Any, b: Any, beta: Any, c: Any, strides: Any) -> Any:
    """Set ``c = alpha * a @ b + beta * c``, for matrices stored row by row in flat arrays.

    ``flips`` says which of a and b are transposed first. ``sizes`` is c's rows and columns and the inner size,
    and ``strides`` the distance between two rows of a, b and c as they are stored. Our own code multiplies small
    matrices, and SciPy's BLAS the others; ``numpy.dot`` can neither add to its output nor take a stride.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = _operands(context, builder, signature, values)
        with builder.if_else(_is_small(builder, *operands)) as (small, large):
            with small:
                _call_ours(builder, _has_avx512(context), *operands)
            with large:
                _call_blas(builder, _SYMBOLS[c.dtype], *operands)
        return context.get_dummy_value()

    return types.void(types.UniTuple(types.boolean, 2), _TRIPLE, c.dtype, a, b, c.dtype, c, _TRIPLE), generate


def _has_avx512(context: Any) -> bool:
    """Say whether Numba compiles for AVX-512. Its cache keeps the code for different processors apart."""
    _, _, features = context.codegen().magic_tuple()
    return "+avx512f" in features


def _is_small(builder: Any, flips: Any, sizes: Any, alpha: Any, *_: Any) -> Any:
    _, columns, inner = sizes
    cached = builder.icmp_signed("<=", builder.mul(columns, inner), products.INDEX(_SMALL))
    rest = builder.and_(builder.or_(columns, inner), products.INDEX(products.lanes_of(alpha.type) - 1))
    return builder.and_(cached, builder.or_(builder.not_(flips[1]), cgutils.is_null(builder, rest)))


def _call_ours(
    builder: Any, has_avx512: bool, flips: Any, sizes: Any, alpha: Any, a: Any, b: Any, beta: Any, c: Any, strides: Any
) -> None:
    _, columns, inner = sizes
    module = builder.module
    kind = alpha.type
    one = products.INDEX(1)
    with builder.goto_entry_block():
        flipped = builder.alloca(kind, _SMALL)
        flipped.align = 64
    with builder.if_then(flips[1]):
        builder.call(products.transposition(module, kind), [columns, inner, b, strides[1], flipped])
    left = [a, builder.select(flips[0], one, strides[0]), builder.select(flips[0], strides[0], one)]
    right = [builder.select(flips[1], flipped, b), builder.select(flips[1], columns, strides[1])]
    builder.call(products.small_product(module, kind, has_avx512), [*sizes, alpha, beta, *left, *right, c, strides[2]])


def _call_blas(
    builder: Any, symbol: str, flips: Any, sizes: Any, alpha: Any, a: Any, b: Any, beta: Any, c: Any, strides: Any
) -> None:
    def pointer(value: Any) -> Any:
        return cgutils.alloca_once_value(builder, value)

    flip_a, flip_b = (pointer(builder.select(flip, *map(ir.IntType(8), b"TN"))) for flip in flips)
    rows, columns, inner, of_a, of_b, of_c = (pointer(builder.trunc(size, ir.IntType(32))) for size in sizes + strides)
    # BLAS stores column by column, so it is asked for the transpose: b.T @ a.T.
    arguments = [flip_b, flip_a, columns, rows, inner, pointer(alpha), b, of_b, a, of_a, pointer(beta), c, of_c]
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(cgutils.get_or_insert_function(builder.module, kind, symbol), arguments)


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Return the address of the count that an atomic operation's first two arguments name."""
    return builder.gep(context.make_array(signature.args[0])(context, builder, values[0]).data, [values[1]])


def _atomic_update(operation: str) -> Callable[..., Any]:
    """Return a function that changes a count and gives its old value, in one step that no thread can come between.

    A thread that sees the new value also sees all that this one wrote before.
    """

    def update(_: Any, counts: Any, place: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.atomic_rmw(operation, _address(context, builder, signature, values), values[2], "seq_cst")

        return types.int64(counts, types.int64, types.int64), generate

    return _intrinsic(update)


atomic_add = _atomic_update("add")
atomic_exchange = _atomic_update("xchg")


@_intrinsic
def atomic_read(_: Any, counts: Any, place: Any) -> Any:
    """Give a count that other threads change."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(_address(context, builder, signature, values), "seq_cst", 8)

    return types.int64(counts, types.int64), generate


give_way = types.ExternalFunction("SwitchToThread" if sys.platform == "win32" else "sched_yield", types.int32())
"""Let any other thread that wants this core have it."""


@_intrinsic
def span(_: Any, array: Any, start: Any, count: Any) -> Any:
    """Give ``array[start : start + count]`` without holding a reference to it, which would cost an atomic count."""
    signature = array(array, types.int64, types.int64)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        whole = context.make_array(array)(context, builder, values[0])
        part = context.make_array(array)(context, builder)
        data = builder.gep(whole.data, [values[1]])
        context.populate_array(
            part, data=data, shape=[values[2]], strides=whole.strides, itemsize=whole.itemsize, meminfo=None
        )
        return part._getvalue()  # noqa: SLF001 (Numba)

    return signature, generate
