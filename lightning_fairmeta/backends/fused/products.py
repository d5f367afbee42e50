"""The LLVM code of a product of small matrices, on which BLAS would spend more time packing than multiplying.

A *tile* is a few rows and vectors of the result, which stay in the processor's registers while the inner index runs.
There are tiles for the 32 registers of AVX-512, and for the 16 of AVX2, which LLVM lowers for any other processor.
All add in the same order, so they give the same numbers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate, product
from typing import Any

from llvmlite import ir
from numba.core import cgutils

INDEX = ir.IntType(64)
_VECTOR_BYTES = 32
# A tile's rows, and the bytes of each vector in a row. The widest tile that fits is taken first.
_TILES = ((2, [32] * 5), (5, [32, 32]), (10, [32]))
_AVX512_TILES = ((5, [64] * 4), (5, [64, 64, 32]), (10, [64, 64]), (10, [64]), (10, [32]))
_SCALAR_ROWS = 10


def lanes_of(kind: ir.Type, vector_bytes: int = _VECTOR_BYTES) -> int:
    return vector_bytes // (4 if isinstance(kind, ir.FloatType) else 8)


class _Writer(ir.IRBuilder):
    """Writes the body of a function of the module, with shorthands for vectors in memory."""

    def __init__(self, function: ir.Function) -> None:
        function.linkage = "linkonce_odr"
        super().__init__(function.append_basic_block())

    def at(self, array: Any, *terms: tuple[Any, Any]) -> Any:
        """Give the address that lies the sum of some products further on."""
        for term in terms:
            array = self.gep(array, [self.mul(*(INDEX(part) if isinstance(part, int) else part for part in term))])
        return array

    def read(self, address: Any, kind: ir.VectorType) -> Any:
        return self.load(self.bitcast(address, kind.as_pointer()), align=1)

    def write(self, address: Any, vector: Any) -> None:
        self.store(vector, self.bitcast(address, vector.type.as_pointer()), align=1)

    def pick(self, one: Any, other: Any, places: list[int]) -> Any:
        return self.shuffle_vector(one, other, ir.VectorType(ir.IntType(32), len(places))(places))

    def repeated(self, value: Any, kind: ir.VectorType) -> Any:
        single = self.insert_element(kind(None), value, INDEX(0))
        return self.pick(single, single, [0] * kind.count)

    def add_product(self, total: Any, one: Any, other: Any) -> Any:
        return self.fadd(total, self.fmul(one, other, flags=["contract"]), flags=["contract"])

    @contextmanager
    def steps(self, done: Any, end: Any, size: int) -> Iterator[Any]:
        """Loop over the whole steps of a size that fit between the variable ``done`` and an end, and move it on."""
        start = self.load(done)
        stop = self.sub(end, self.srem(self.sub(end, start), INDEX(size)))
        with cgutils.for_range_slice(self, start, stop, INDEX(size)) as (place, _):
            yield place
        self.store(stop, done)

    def counter(self) -> Any:
        return cgutils.alloca_once_value(self, INDEX(0))


def _declared(module: ir.Module, name: str, kinds: list[ir.Type]) -> ir.Function:
    return cgutils.get_or_insert_function(module, ir.FunctionType(ir.VoidType(), kinds), f"fairmeta_{name}")


def small_product(module: ir.Module, kind: ir.Type, has_avx512: bool) -> ir.Function:
    """Give the function that sets ``c = alpha * a @ b + beta * c``. Where beta is 0, what c held has no effect.

    It takes c's rows and columns, the inner size, alpha and beta. Then come a, b and c, each with the distance between
    its rows, and a also with that between its columns.
    """
    array = kind.as_pointer()
    function = _declared(
        module, f"product_{kind}", [*[INDEX] * 3, kind, kind, array, INDEX, INDEX, *[array, INDEX] * 2]
    )
    if not function.is_declaration:
        return function
    code = _Writer(function)
    rows, columns = function.args[:2]
    tiles = [
        (height, [lanes_of(kind, size) for size in sizes])
        for height, sizes in (_AVX512_TILES if has_avx512 else _TILES)
    ]
    columns_done = code.counter()
    for most_rows, lanes in [*tiles, (_SCALAR_ROWS, [1])]:
        with code.steps(columns_done, columns, sum(lanes)) as column:
            rows_done = code.counter()
            for height in (most_rows, 1):
                with code.steps(rows_done, rows, height) as row:
                    _tile(code, row, column, height, lanes)
    code.ret_void()
    return function


def _tile(code: _Writer, row: Any, column: Any, height: int, lanes: list[int]) -> None:
    _, _, inner, alpha, beta, a, a_rows, a_columns, b, b_rows, c, c_rows = code.function.args
    offsets = accumulate(lanes[:-1], initial=0)
    kinds = {offset: ir.VectorType(alpha.type, count) for offset, count in zip(offsets, lanes, strict=True)}
    totals = {
        (down, offset): cgutils.alloca_once_value(code, kinds[offset](None))
        for down, offset in product(range(height), kinds)
    }
    with cgutils.for_range(code, inner) as loop:
        start = code.at(a, (row, a_rows), (loop.index, a_columns))
        lefts = [code.load(code.at(start, (down, a_rows))) for down in range(height)]
        for offset, kind in kinds.items():
            right = code.read(code.at(b, (loop.index, b_rows), (column, 1), (offset, 1)), kind)
            for down, left in enumerate(lefts):
                total = totals[down, offset]
                code.store(code.add_product(code.load(total), code.repeated(left, kind), right), total)
    with code.if_else(code.fcmp_ordered("==", beta, beta.type(0))) as branches:
        for keeps, branch in enumerate(branches):
            with branch:
                for (down, offset), total in totals.items():
                    kind = kinds[offset]
                    address = code.at(c, (row, c_rows), (down, c_rows), (column, 1), (offset, 1))
                    result = code.fmul(code.repeated(alpha, kind), code.load(total))
                    if keeps:
                        result = code.add_product(result, code.repeated(beta, kind), code.read(address, kind))
                    code.write(address, result)


def transposition(module: ir.Module, kind: ir.Type) -> ir.Function:
    """Give the function that takes rows and columns, both whole vectors, a matrix with its stride, and a target."""
    function = _declared(module, f"transpose_{kind}", [INDEX, INDEX, kind.as_pointer(), INDEX, kind.as_pointer()])
    if not function.is_declaration:
        return function
    code = _Writer(function)
    rows, columns, source, stride, target = function.args
    lanes = lanes_of(kind)
    half = lanes // 2
    zips = [[first + place // 2 + place % 2 * lanes for place in range(lanes)] for first in (0, half)]
    with code.steps(code.counter(), rows, lanes) as row, code.steps(code.counter(), columns, lanes) as column:
        start = code.at(source, (row, stride), (column, 1))
        block = [code.read(code.at(start, (down, stride)), ir.VectorType(kind, lanes)) for down in range(lanes)]
        # Zipping the upper rows with the lower ones, once for each bit of a place, swaps a value's row and column.
        for _ in range(half.bit_length()):
            block = [code.pick(block[down], block[down + half], places) for down in range(half) for places in zips]
        for down, vector in enumerate(block):
            code.write(code.at(target, (column, rows), (down, rows), (row, 1)), vector)
    code.ret_void()
    return function
