"""Numbers, vectors and addresses of a program that is being written.

Their operators compute nothing: each appends one LLVM instruction. A Python number on either side
becomes a constant of the other side's type, and nothing else is converted unasked. Floating-point
arithmetic is strict, so results depend on the order written here and not on the optimiser.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from featkit._jit.target import QUAD

LlvmType = Any
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()


def vector_type(element: LlvmType, count: int) -> LlvmType:
    return ir.VectorType(element, count)


def _element(kind: LlvmType) -> LlvmType:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def _operator(on_integers: str, on_floats: str = "", *, swap: bool = False) -> "_Operator":
    def apply(self: "Value", other: "Value | float") -> "Value":
        operands = self.raw, self.like(other).raw
        emit = getattr(self.builder, on_floats if self.is_float else on_integers)
        return Value(self.builder, emit(*operands[:: -1 if swap else 1]))

    return apply


def _comparison(relation: str) -> "_Operator":
    def apply(self: "Value", other: "Value | float") -> "Value":
        emit = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return Value(self.builder, emit(relation, self.raw, self.like(other).raw))

    return apply


_Operator = Callable[["Value", "Value | float"], "Value"]


class Value:
    """A scalar or a vector, of signed integers or of floats."""

    def __init__(self, builder: Any, raw: Any) -> None:
        self.builder = builder
        self.raw = raw
        self.is_float = _element(raw.type) in (F32, F64)

    __add__ = __radd__ = _operator("add", "fadd")
    __sub__ = _operator("sub", "fsub")
    __rsub__ = _operator("sub", "fsub", swap=True)
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __truediv__ = _operator("", "fdiv")
    __floordiv__ = _operator("sdiv")  # Rounds towards zero, as in C.
    __mod__ = _operator("srem")
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("ashr")
    shift_in_zeros = _operator("lshr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equals = _comparison("==")
    differs = _comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("a Value is not known until the kernel runs: use Function.when")

    def __neg__(self) -> "Value":
        return Value(self.builder, self.builder.fneg(self.raw)) if self.is_float else 0 - self

    def like(self, other: "Value | float") -> "Value":
        if isinstance(other, Value):
            return other
        return constant(self.builder, self.raw.type, other)

    def mul_add(self, factor: "Value | float", addend: "Value | float") -> "Value":
        """self * factor + addend, rounded once where the processor can."""
        return self._intrinsic("fmuladd", self.like(factor), self.like(addend))

    def sqrt(self) -> "Value":
        return self._intrinsic("sqrt")

    def byte_swapped(self) -> "Value":
        return Value(self.builder, self.builder.bswap(self.raw))

    def leading_zeros(self) -> "Value":
        return Value(self.builder, self.builder.ctlz(self.raw, ir.IntType(1)(0)))

    def choose(self, if_true: "Value", if_false: "Value | float") -> "Value":
        chosen = self.builder.select(self.raw, if_true.raw, if_true.like(if_false).raw)
        return Value(self.builder, chosen)

    def at_least(self, other: "Value | float") -> "Value":
        return (self > other).choose(self, other)

    def at_most(self, other: "Value | float") -> "Value":
        return (self < other).choose(self, other)

    def to(self, element: LlvmType) -> "Value":
        """Convert to another type. A float becomes an integer by truncation, and must fit."""
        if element not in (F32, F64):
            narrower = self.is_float or element.width < _element(self.raw.type).width
            emit = self.builder.trunc if narrower else self.builder.sext
            emit = self.builder.fptosi if self.is_float else emit
        elif self.is_float:
            emit = self.builder.fpext if element == F64 else self.builder.fptrunc
        else:
            emit = self.builder.sitofp
        return Value(self.builder, emit(self.raw, self._shaped(element)))

    def bits_as(self, element: LlvmType) -> "Value":
        return Value(self.builder, self.builder.bitcast(self.raw, self._shaped(element)))

    def pointer_to(self, element: LlvmType) -> "Pointer":
        return Pointer(self.builder, self.builder.inttoptr(self.raw, element.as_pointer()), element)

    def spread(self, count: int) -> "Value":
        """A vector of `count` copies of this scalar."""
        empty = vector_type(self.raw.type, 1)(ir.Undefined)
        single = Value(self.builder, self.builder.insert_element(empty, self.raw, I32(0)))
        return single.pick([0] * count)

    def lane(self, index: int) -> "Value":
        return Value(self.builder, self.builder.extract_element(self.raw, I32(index)))

    def pick(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """The chosen lanes of this vector followed by `other`."""
        mask = vector_type(I32, len(lanes))(list(lanes))
        second = self if other is None else other
        return Value(self.builder, self.builder.shuffle_vector(self.raw, second.raw, mask))

    def _shaped(self, element: LlvmType) -> LlvmType:
        kind = self.raw.type
        return vector_type(element, kind.count) if isinstance(kind, ir.VectorType) else element

    def _intrinsic(self, name: str, *others: "Value") -> "Value":
        kind, module = self.raw.type, self.builder.module
        suffix = f"v{kind.count}f32" if isinstance(kind, ir.VectorType) else "f32"
        name = f"llvm.{name}.{suffix}"
        signature = ir.FunctionType(kind, [kind] * (1 + len(others)))
        function = module.globals.get(name) or ir.Function(module, signature, name)
        operands = [self.raw, *(other.raw for other in others)]
        return Value(self.builder, self.builder.call(function, operands))


def constant(builder: Any, kind: LlvmType, number: float) -> Value:
    element = _element(kind)
    scalar = element(float(number) if element in (F32, F64) else int(number))
    return Value(builder, scalar if kind == element else kind([scalar] * kind.count))


class Pointer:
    """The address of an array. Nothing checks the bounds."""

    def __init__(self, builder: Any, raw: Any, element: LlvmType, alignment: int = 1) -> None:
        self.builder = builder
        self.raw = raw
        self.element = element
        self.alignment = alignment

    def __add__(self, index: Value | int) -> "Pointer":
        offset = index.raw if isinstance(index, Value) else I64(index)
        moved = self.builder.gep(self.raw, [offset], inbounds=True)
        return Pointer(self.builder, moved, self.element, self.alignment)

    def __getitem__(self, index: Value | int) -> Value:
        return Value(self.builder, self.builder.load((self + index).raw, align=self.alignment))

    def __setitem__(self, index: Value | int, value: Value | float) -> None:
        if not isinstance(value, Value):
            value = constant(self.builder, self.element, value)
        self.builder.store(value.raw, (self + index).raw, align=self.alignment)

    def view(self, element: LlvmType) -> "Pointer":
        return Pointer(self.builder, self.builder.bitcast(self.raw, element.as_pointer()), element)

    def prefetch(self) -> None:
        """Ask for this line of memory, which need not exist, in the second-level cache."""
        module, line = self.builder.module, self.view(I8).raw
        signature = ir.FunctionType(ir.VoidType(), [line.type, I32, I32, I32])
        name = "llvm.prefetch.p0"
        function = module.globals.get(name) or ir.Function(module, signature, name)
        self.builder.call(function, [line, I32(0), I32(2), I32(1)])

    def address(self) -> Value:
        return Value(self.builder, self.builder.ptrtoint(self.raw, I64))


# MERGED: Moving data between rows in memory and the lanes of vectors.


def _transpose_quads(rows: Sequence[Value], lanes: int) -> list[Value]:
    """Transpose the 4-by-4 block in each 128 bits of four vectors: the cheap kind of shuffle."""

    def mix(left: Value, right: Value, order: Sequence[int]) -> Value:
        picks = [i if i < QUAD else lanes + i - QUAD for i in order]
        return left.pick([quad + i for quad in range(0, lanes, QUAD) for i in picks], right)

    halves = [
        [mix(rows[row], rows[row + 1], order) for row in (0, 2)]
        for order in ((0, 4, 1, 5), (2, 6, 3, 7))
    ]
    return [
        mix(top, bottom, order) for top, bottom in halves for order in ((0, 1, 4, 5), (2, 3, 6, 7))
    ]


def gather_lanes(sources: Sequence[Pointer]) -> list[Value]:
    """Four vectors: lane l of vector i is `sources[l][i]`."""
    rows = []
    for row in range(QUAD):
        parts = [source.view(vector_type(source.element, QUAD))[0] for source in sources[row::QUAD]]
        width = QUAD
        while len(parts) > 1:
            width *= 2
            parts = [a.pick(range(width), b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        rows.append(parts[0])
    return _transpose_quads(rows, len(sources))


def scatter_lanes(values: Sequence[Value], targets: Sequence[Pointer]) -> None:
    """The reverse of `gather`, for up to four vectors."""
    count = len(values)
    rows = _transpose_quads([*values, *[values[0]] * (QUAD - count)], len(targets))
    for lane, target in enumerate(targets):
        first = lane - lane % QUAD
        own = rows[lane % QUAD].pick(range(first, first + count))
        target.view(vector_type(target.element, count))[0] = own
