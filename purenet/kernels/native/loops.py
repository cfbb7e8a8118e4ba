"""Vector loops, written as Python that runs once and leaves LLVM's code behind.

    def double(k, x, y):
        for i in k.range(0, 64, k.lanes):
            y.store(i, x.load(i) * 2.0)

A `for` over `k.range` or `k.when` becomes a loop or a branch of the kernel, so its Python body runs
once. A `for` over anything else is unrolled. A value that a loop changes must be a `Variable`.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from purenet.kernels._op import round_up
from purenet.kernels.native.processor import Processor

INDEX, INT32, FLOAT, POINTER = ir.IntType(64), ir.IntType(32), ir.FloatType(), ir.PointerType()
CACHE_LINE = 64


class _BFloat16(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT16 = _BFloat16()


def _operator(on_integers: str, on_floats: str = "", *, swapped: bool = False) -> Any:
    def apply(self: "Value", other: Any) -> "Value":
        first, second = self.ir, self.k.constant(other, self.ir.type)
        instruction = getattr(self.k.builder, on_floats if _is_float(first) else on_integers)
        return Value(self.k, instruction(*((second, first) if swapped else (first, second))))

    return apply


def _comparison(sign: str) -> Any:
    def apply(self: "Value", other: Any) -> "Value":
        first, builder = self.ir, self.k.builder
        compare = builder.fcmp_ordered if _is_float(first) else builder.icmp_signed
        return Value(self.k, compare(sign, first, self.k.constant(other, first.type)))

    return apply


def _is_float(value: ir.Value) -> bool:
    return getattr(value.type, "element", value.type) == FLOAT


class Value:
    """An index or a vector. `//`, `%` and `>>` take integers as unsigned, comparisons as signed."""

    def __init__(self, k: "Kernel", value: ir.Value) -> None:
        self.k, self._value = k, value

    @property
    def ir(self) -> ir.Value:
        return self._value

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swapped=True)
    __floordiv__, __mod__, __rshift__ = _operator("udiv"), _operator("urem"), _operator("lshr")
    __truediv__, __lshift__ = _operator("", "fdiv"), _operator("shl")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lt__, __le__, __gt__, __ge__, equals = map(_comparison, ("<", "<=", ">", ">=", "=="))

    def __invert__(self) -> "Value":
        return Value(self.k, self.k.builder.not_(self.ir))

    def plus_product(self, a: "Value", b: "Value") -> "Value":
        """Rounds once, on a processor that can."""
        return self.k.intrinsic(f"fmuladd.v{self.k.lanes}f32", a.ir.type, a, b, self)

    def plus_pair_products(self, a: "Value", b: "Value") -> "Value":
        """Each lane of `a` and `b` holds two bfloat16. It needs `Processor.multiplies_pairs`."""
        halves = ir.VectorType(_BFLOAT16, 2 * self.k.lanes)
        factors = (self.k.builder.bitcast(value.ir, halves) for value in (a, b))
        return self.k.intrinsic("x86.avx512bf16.dpbf16ps.512", a.ir.type, self, *factors)

    def __bool__(self) -> bool:
        raise TypeError("this value is known only as the kernel runs; use k.when or k.where")


Index = Value | int


class Variable(Value):
    """A value that can be set again. LLVM keeps it in a register."""

    def __init__(self, k: "Kernel", first: Index) -> None:
        start = k.constant(first, INDEX)
        super().__init__(k, k.prologue.alloca(start.type))
        k.builder.store(start, self._value)

    @property
    def ir(self) -> ir.Value:
        return self.k.builder.load(self._value)

    def set(self, value: Index) -> None:
        self.k.builder.store(self.k.constant(value, self._value.allocated_type), self._value)

    def add_product(self, a: Value, b: Value) -> None:
        self.set(self.plus_product(a, b))


@dataclasses.dataclass(frozen=True)
class Array:
    """A flat array of float32 or signed integers. Nothing checks an index."""

    k: "Kernel"
    pointer: ir.Value
    dtype: np.dtype

    def at(self, index: Index) -> "Array":
        """The array that starts at this element."""
        offset = self.k.constant(index, INDEX)
        pointer = self.k.builder.gep(self.pointer, [offset], source_etype=self._element)
        return Array(self.k, pointer, self.dtype)

    def __getitem__(self, index: Index) -> Value:
        """A float, or an integer as an index."""
        value = self.k.builder.load(self.at(index).pointer, typ=self._element)
        return Value(self.k, value if _is_float(value) else self.k.builder.sext(value, INDEX))

    def __setitem__(self, index: Index, value: Index) -> None:
        self.k.builder.store(self._narrowed(value, self._element), self.at(index).pointer)

    def load(self, index: Index, mask: Value | None = None, lanes: int | None = None) -> Value:
        """A vector from `index` on; integers become int32. Masked lanes are 0, and are not read."""
        k, vector = self.k, ir.VectorType(self._element, lanes or self.k.lanes)
        pointer = self.at(index).pointer
        if mask is None:
            value = k.builder.load(pointer, typ=vector, align=1)
        else:
            operands = pointer, INT32(1), mask, ir.Constant(vector, None)
            value = k.intrinsic(f"masked.load.{self._suffix(vector)}", vector, *operands).ir
        if not _is_float(value) and lanes is None:
            value = k.builder.sext(value, ir.VectorType(INT32, k.lanes))
        return Value(k, value)

    def store(self, index: Index, value: Value, mask: Value | None = None) -> None:
        k, vector = self.k, ir.VectorType(self._element, self.k.lanes)
        operands = self._narrowed(value, vector), self.at(index).pointer
        if mask is None:
            k.builder.store(*operands, align=1)
        else:
            name = f"masked.store.{self._suffix(vector)}"
            k.intrinsic(name, ir.VoidType(), *operands, INT32(1), mask)

    def prefetch(self, *, to_write: bool = True) -> None:
        """Starts to bring the first element's line into the cache. It may lie anywhere."""
        how = (1, 3, 1) if to_write else (0, 2, 1)  # Whether to write, how near, and as data.
        self.k.intrinsic("prefetch.p0", ir.VoidType(), self.pointer, *map(INT32, how))

    def unless(self, condition: Value, other: "Array") -> "Array":
        """This array, or the other where the condition holds."""
        pointer = self.k.builder.select(condition.ir, other.pointer, self.pointer)
        return Array(self.k, pointer, self.dtype)

    @property
    def _element(self) -> ir.Type:
        return FLOAT if self.dtype == np.float32 else ir.IntType(8 * self.dtype.itemsize)

    def _narrowed(self, value: Index, to: ir.Type) -> ir.Value:
        own = self.k.constant(value, to)
        return own if own.type == to else self.k.builder.trunc(own, to)

    def _suffix(self, vector: ir.VectorType) -> str:
        return f"v{vector.count}{self.dtype.kind}{8 * self.dtype.itemsize}.p0"


class Block:
    """`width` vectors of neighbouring channels. With `count`, only so many of them exist."""

    def __init__(self, k: "Kernel", first: Index, width: int, count: Index | None = None) -> None:
        self.first, self.width, self.size = first, width, width * k.lanes
        self._k, self._is_whole = k, count is None
        self.count = self.size if count is None else k.minimum(count, self.size)
        self.offsets = range(0, self.size, k.lanes)
        self._masks = [None if count is None else k.first_lanes(count - n) for n in self.offsets]

    def each_vector(self) -> Iterator[tuple[Index, "Block"]]:
        """A loop over its vectors: each one's offset, and the vector as a block."""
        for offset in self._k.range(0, self.count, self._k.lanes):
            count = None if self._is_whole else self.count - offset
            yield offset, Block(self._k, self.first + offset, 1, count)

    def load(self, pixel: Array) -> list[Value]:
        own = pixel.at(self.first)
        return [own.load(n, mask) for n, mask in zip(self.offsets, self._masks, strict=True)]

    def add_to(self, sums: Array, terms: Sequence[Value], is_first: Value) -> None:
        """The first terms replace what the memory holds."""
        pairs = zip(self.load(sums), terms, strict=True)
        self.store(sums, [self._k.where(is_first, term, before + term) for before, term in pairs])

    def zeroed(self, vectors: Sequence[Value]) -> list[Value]:
        """The vectors with zeros in the lanes that do not exist."""
        pairs = zip(self._masks, vectors, strict=True)
        return [value if mask is None else self._k.where(mask, value, 0.0) for mask, value in pairs]

    def store(self, pixel: Array, vectors: Sequence[Value]) -> None:
        own = pixel.at(self.first)
        for offset, vector, mask in zip(self.offsets, vectors, self._masks, strict=True):
            own.store(offset, vector, mask)


class Kernel:
    """Builds the function that does one task.

    Attributes:
        task: the task's number. A thread may get any tasks, but mostly gets neighbours.
    """

    def __init__(self, processor: Processor) -> None:
        self.processor, self.lanes, self.module = processor, processor.lanes, ir.Module()
        signature = ir.FunctionType(ir.VoidType(), [POINTER, POINTER, INDEX, INDEX])
        function = ir.Function(self.module, signature, "task")
        self._arrays, self._scratch, *tasks = function.args
        self.task, self._previous_task = (Value(self, task) for task in tasks)
        self.prologue = ir.IRBuilder(function.append_basic_block())
        self._start = function.append_basic_block()
        self.builder = ir.IRBuilder(self._start)
        self.scratch_bytes = 0

    def finished(self, body: Callable[..., None], dtypes: Sequence[Any]) -> str:
        """LLVM's text for `body(self, *arrays)`."""
        pointers = Array(self, self._arrays, np.dtype(np.int64))
        arrays = [
            Array(self, self.builder.load(pointers.at(n).pointer, typ=POINTER), np.dtype(dtype))
            for n, dtype in enumerate(dtypes)
        ]
        body(self, *arrays)
        self.builder.ret_void()
        self.prologue.branch(self._start)
        return str(self.module)

    def scratch(self, size: int, dtype: Any = np.float32) -> Array:
        """Memory of the thread's own. It keeps its values from the previous task."""
        start = Array(self, self._scratch, np.dtype(np.int8)).at(self.scratch_bytes)
        self.scratch_bytes += round_up(size * np.dtype(dtype).itemsize, CACHE_LINE)
        return Array(self, start.pointer, np.dtype(dtype))

    def starts_run(self, tasks: int) -> Value:
        """Whether the thread's previous task, if any, was in another run of so many tasks."""
        is_same_run = (self._previous_task // tasks).equals(self.task // tasks)
        return ~is_same_run | (self._previous_task < 0)

    def table(self, values: Any) -> Array:
        """Integers that are known as the kernel is written."""
        content = bytearray(np.asarray(values, np.int64).tobytes())
        kind = ir.ArrayType(ir.IntType(8), len(content))
        table = ir.GlobalVariable(self.module, kind, self.module.get_unique_name("table"))
        table.initializer, table.global_constant = ir.Constant(kind, content), True
        table.linkage, table.align = "private", 8
        return Array(self, self.builder.bitcast(table, POINTER), np.dtype(np.int64))

    def range(self, start: Index, stop: Index | None = None, step: int = 1) -> Iterator[Index]:
        """A loop, as over Python's `range` with a positive step."""
        if stop is None:
            start, stop = 0, start
        if isinstance(start, int) and isinstance(stop, int) and stop - start <= step:
            yield from range(start, stop, step)
            return
        builder, counter, end = self.builder, Variable(self, start), self.fixed(stop)
        with builder.if_then((counter < end).ir):
            builder.branch(top := builder.append_basic_block())
            builder.position_at_end(top)
            yield self.fixed(counter)
            counter.set(counter + step)
            builder.cbranch((counter < end).ir, top, after := builder.append_basic_block())
            builder.position_at_end(after)

    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.ir):
            yield

    def any(self, flags: Value) -> Value:
        """Whether one of 64 lanes is true."""
        return ~Value(self, self.builder.bitcast(flags.ir, INDEX)).equals(0)

    def set_bits(self, flags: Value) -> Iterator[Value]:
        """A loop over the numbers of the lanes that are true, among 64."""
        left = Variable(self, Value(self, self.builder.bitcast(flags.ir, INDEX)))
        for _ in self.range(self.intrinsic("ctpop.i64", INDEX, left)):
            yield self.intrinsic("cttz.i64", INDEX, left, ir.IntType(1)(1))
            left.set(left & (left - 1))

    def blocks(self, channels: int, width: int) -> Iterator[Block]:
        """A loop over so many channels, `width` vectors at a time."""
        size = width * self.lanes
        for first in self.range(0, channels, size):
            yield Block(self, first, width, channels - first if channels % size else None)

    def peeled_blocks(self, channels: int, width: int) -> Iterator[Block]:
        """As `blocks`, but a last short block gets code of its own, so the others need no masks."""
        rest = channels % (width * self.lanes)
        yield from self.blocks(channels - rest, width)
        if rest:
            yield Block(self, channels - rest, width, rest)

    def fixed(self, value: Index) -> Value:
        """What a variable holds now, or a Python integer as an index."""
        return Value(self, self.constant(value, INDEX))

    def splat(self, value: Index | float, lanes: int | None = None, bits: int = 32) -> Value:
        """A vector with the value in each lane."""
        one = self.constant(value, FLOAT if isinstance(value, float) else INDEX)
        one = one if _is_float(one) else self.builder.trunc(one, ir.IntType(bits))
        empty = ir.Constant(ir.VectorType(one.type, lanes or self.lanes), ir.Undefined)
        first = self.builder.insert_element(empty, one, INT32(0))
        zeros = ir.Constant(ir.VectorType(INT32, empty.type.count), None)
        return Value(self, self.builder.shuffle_vector(first, empty, zeros))

    def as_integers(self, floats: Value) -> Value:
        """The bits of each lane."""
        return Value(self, self.builder.bitcast(floats.ir, ir.VectorType(INT32, self.lanes)))

    def from_bits(self, integers: Value) -> Value:
        return Value(self, self.builder.bitcast(integers.ir, ir.VectorType(FLOAT, self.lanes)))

    def shuffled(self, first: Value, second: Value, lanes: Sequence[int]) -> Value:
        """The vector of these lanes, which are numbered through both."""
        numbers = ir.Constant(ir.VectorType(INT32, len(lanes)), list(lanes))
        return Value(self, self.builder.shuffle_vector(first.ir, second.ir, numbers))

    def largest_lane(self, integers: Value) -> Value:
        largest = self.intrinsic(f"vector.reduce.smax.v{self.lanes}i32", INT32, integers)
        return Value(self, self.builder.sext(largest.ir, INDEX))

    def as_floats(self, integers: Value) -> Value:
        return Value(self, self.builder.sitofp(integers.ir, ir.VectorType(FLOAT, self.lanes)))

    def zeros(self, count: int) -> list[Variable]:
        """So many vectors to sum in."""
        zero = Value(self, ir.Constant(ir.VectorType(FLOAT, self.lanes), None))
        return [Variable(self, zero) for _ in range(count)]

    def lane_numbers(self, lanes: int | None = None) -> Value:
        count = lanes or self.lanes
        return Value(self, ir.Constant(ir.VectorType(INT32, count), list(range(count))))

    def first_lanes(self, count: Index, lanes: int | None = None) -> Value:
        return self.lane_numbers(lanes) < self.splat(count, lanes)

    def where(self, condition: Value, yes: Any, no: Any) -> Value:
        kind = next((value.ir.type for value in (yes, no) if isinstance(value, Value)), INDEX)
        choices = self.constant(yes, kind), self.constant(no, kind)
        return Value(self, self.builder.select(condition.ir, *choices))

    def minimum(self, a: Any, b: Any) -> Any:
        return min(a, b) if isinstance(a, int) and isinstance(b, int) else self.where(a < b, a, b)

    def maximum(self, a: Any, b: Any) -> Any:
        return max(a, b) if isinstance(a, int) and isinstance(b, int) else self.where(a > b, a, b)

    def constant(self, value: Any, kind: ir.Type) -> ir.Value:
        """A Python number as `kind`, in each lane if that is a vector. A `Value` stays as it is."""
        if isinstance(value, Value):
            return value.ir
        value = value.item() if isinstance(value, np.generic) else value
        return ir.Constant(kind, [value] * kind.count if hasattr(kind, "count") else value)

    def intrinsic(self, name: str, result: ir.Type, *operands: Value | ir.Value) -> Value:
        values = [operand.ir if isinstance(operand, Value) else operand for operand in operands]
        signature = ir.FunctionType(result, [value.type for value in values])
        name = f"llvm.{name}"
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return Value(self, self.builder.call(function, values))
