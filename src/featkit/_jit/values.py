"""The numbers, vectors and addresses of a kernel that is being written.

Their operators compute nothing: each appends one LLVM instruction. A Python number on either side
becomes a constant of the other side's type, and nothing else is converted unasked. Floating-point
arithmetic is strict, so results depend on the order written here and not on the optimiser.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from featkit._jit.target import QUAD

# llvmlite has no type annotations.
LlvmType = Any
_LlvmValue = Any
_LlvmBuilder = Any

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()


def vector_type(element: LlvmType, count: int) -> LlvmType:
    return ir.VectorType(element, count)


def _element_type(kind: LlvmType) -> LlvmType:
    """The type of a vector's lanes, or a scalar's own type."""
    return kind.element if isinstance(kind, ir.VectorType) else kind


def constant(builder: _LlvmBuilder, kind: LlvmType, number: float) -> "Value":
    """A number of this type. A vector has it in every lane."""
    element = _element_type(kind)
    scalar = element(float(number) if element in (F32, F64) else int(number))
    return Value(builder, scalar if kind == element else kind([scalar] * kind.count))


def call_external(
    builder: _LlvmBuilder, name: str, result: LlvmType, operands: Sequence[_LlvmValue]
) -> _LlvmValue:
    """Call a C function or an LLVM intrinsic, and declare it if this is its first use."""
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, operands)


_Operator = Callable[["Value", "Value | float"], "Value"]


def _operator(on_integers: str, on_floats: str = "", *, swap: bool = False) -> _Operator:
    """A binary operator, from the names of the builder's methods that emit its instruction."""

    def apply(self: "Value", other: "Value | float") -> "Value":
        emit = getattr(self.builder, on_floats if self.is_float else on_integers)
        left, right = (self.like(other), self) if swap else (self, self.like(other))
        return Value(self.builder, emit(left.raw, right.raw))

    return apply


def _comparison(relation: str) -> _Operator:
    """A comparison, which gives one bit for each lane. Any comparison with NaN is false."""

    def apply(self: "Value", other: "Value | float") -> "Value":
        emit = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return Value(self.builder, emit(relation, self.raw, self.like(other).raw))

    return apply


class Value:
    """A scalar or a vector, of signed integers or of floats. `raw` is llvmlite's object for it."""

    def __init__(self, builder: _LlvmBuilder, raw: _LlvmValue) -> None:
        self.builder = builder
        self.raw = raw
        self.is_float = _element_type(raw.type) in (F32, F64)

    def __bool__(self) -> bool:
        raise TypeError("a Value is not known until the kernel runs: use KernelFunction.when")

    def like(self, other: "Value | float") -> "Value":
        """A Python number as a constant of this value's type. A `Value` is returned as it is."""
        if isinstance(other, Value):
            return other
        return constant(self.builder, self.raw.type, other)

    # Arithmetic

    __add__ = __radd__ = _operator("add", "fadd")
    __sub__ = _operator("sub", "fsub")
    __rsub__ = _operator("sub", "fsub", swap=True)
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __truediv__ = _operator("", "fdiv")
    __floordiv__ = _operator("sdiv")  # This rounds towards zero, as in C and unlike Python.
    __mod__ = _operator("srem")

    def __neg__(self) -> "Value":
        return Value(self.builder, self.builder.fneg(self.raw)) if self.is_float else 0 - self

    def mul_add(self, factor: "Value | float", addend: "Value | float") -> "Value":
        """self * factor + addend in float32, rounded once where the processor can."""
        return self._float32_intrinsic("fmuladd", self.like(factor), self.like(addend))

    def sqrt(self) -> "Value":
        return self._float32_intrinsic("sqrt")

    def at_least(self, other: "Value | float") -> "Value":
        return (self > other).choose(self, other)

    def at_most(self, other: "Value | float") -> "Value":
        return (self < other).choose(self, other)

    def _float32_intrinsic(self, name: str, *others: "Value") -> "Value":
        kind = self.raw.type
        suffix = f"v{kind.count}f32" if isinstance(kind, ir.VectorType) else "f32"
        operands = [self.raw, *(other.raw for other in others)]
        result = call_external(self.builder, f"llvm.{name}.{suffix}", kind, operands)
        return Value(self.builder, result)

    # Bits

    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("ashr")  # This keeps the sign.
    shift_in_zeros = _operator("lshr")  # This is `>>` of an unsigned integer.

    def byte_swapped(self) -> "Value":
        return Value(self.builder, self.builder.bswap(self.raw))

    def leading_zeros(self) -> "Value":
        """The number of zero bits above the highest one. For 0 that is the whole width."""
        zero_is_undefined = ir.IntType(1)(0)
        return Value(self.builder, self.builder.ctlz(self.raw, zero_is_undefined))

    # Conditions

    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equals = _comparison("==")  # `==` and `!=` keep their meaning in Python.
    differs = _comparison("!=")

    def choose(self, if_true: "Value", if_false: "Value | float") -> "Value":
        """Select by this condition, lane by lane and with no branch, as `np.where` does."""
        chosen = self.builder.select(self.raw, if_true.raw, if_true.like(if_false).raw)
        return Value(self.builder, chosen)

    # Conversions

    def to(self, element: LlvmType) -> "Value":
        """Convert each lane. A float becomes an integer by truncation, and must fit."""
        builder = self.builder
        to_float = element in (F32, F64)
        if self.is_float and to_float:
            emit = builder.fpext if element == F64 else builder.fptrunc
        elif self.is_float:
            emit = builder.fptosi
        elif to_float:
            emit = builder.sitofp
        elif element.width < _element_type(self.raw.type).width:
            emit = builder.trunc
        else:
            emit = builder.sext
        return Value(builder, emit(self.raw, self._same_lanes_of(element)))

    def bits_as(self, element: LlvmType) -> "Value":
        """The same bits as another type of the same width."""
        return Value(self.builder, self.builder.bitcast(self.raw, self._same_lanes_of(element)))

    def pointer_to(self, element: LlvmType) -> "Pointer":
        """This integer as the address of an array."""
        return Pointer(self.builder, self.builder.inttoptr(self.raw, element.as_pointer()), element)

    def _same_lanes_of(self, element: LlvmType) -> LlvmType:
        kind = self.raw.type
        return vector_type(element, kind.count) if isinstance(kind, ir.VectorType) else element

    # Vectors

    def spread(self, count: int) -> "Value":
        """A vector of `count` copies of this scalar."""
        empty = vector_type(self.raw.type, 1)(ir.Undefined)
        single = Value(self.builder, self.builder.insert_element(empty, self.raw, I32(0)))
        return single.pick([0] * count)

    def lane(self, index: int) -> "Value":
        return Value(self.builder, self.builder.extract_element(self.raw, I32(index)))

    def pick(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """A vector of the chosen lanes. Those of `other` are numbered after this vector's."""
        mask = vector_type(I32, len(lanes))(list(lanes))
        second = self if other is None else other
        return Value(self.builder, self.builder.shuffle_vector(self.raw, second.raw, mask))


class Pointer:
    """The address of an array. Indexes and `+` count elements, and nothing checks the bounds.

    `alignment` is the number of bytes that every element's address is promised to be a multiple of.
    """

    def __init__(
        self, builder: _LlvmBuilder, raw: _LlvmValue, element: LlvmType, alignment: int = 1
    ) -> None:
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
        """The same memory as an array of another type, with no promise of alignment."""
        return Pointer(self.builder, self.builder.bitcast(self.raw, element.as_pointer()), element)

    def address(self) -> Value:
        return Value(self.builder, self.builder.ptrtoint(self.raw, I64))

    def prefetch(self) -> None:
        """Ask for this line of memory, which need not exist, in the second-level cache."""
        for_reading, second_level, as_data = I32(0), I32(2), I32(1)
        operands = [self.view(I8).raw, for_reading, second_level, as_data]
        call_external(self.builder, "llvm.prefetch.p0", ir.VoidType(), operands)


# Kernels keep a different frame in each lane of a vector, while memory holds each frame as a row.
# Moving between the two is a transposition, which is done four columns at a time.


def gather_lanes(sources: Sequence[Pointer]) -> list[Value]:
    """Load four columns of one row for each lane: `result[i].lane(r)` is `sources[r][i]`."""
    rows = []
    for row in range(QUAD):
        # Join the quads of the rows `row`, `row + 4`, … into one vector, in pairs.
        parts = [source.view(vector_type(source.element, QUAD))[0] for source in sources[row::QUAD]]
        width = QUAD
        while len(parts) > 1:
            width *= 2
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [low.pick(range(width), high) for low, high in pairs]
        rows.append(parts[0])
    return _transpose_quads(rows, len(sources))


def scatter_lanes(values: Sequence[Value], targets: Sequence[Pointer]) -> None:
    """The reverse of `gather_lanes`, for up to four columns."""
    count = len(values)
    padded = [*values, *[values[0]] * (QUAD - count)]
    rows = _transpose_quads(padded, len(targets))
    for lane, target in enumerate(targets):
        quad_start = lane - lane % QUAD
        row = rows[lane % QUAD].pick(range(quad_start, quad_start + count))
        target.view(vector_type(target.element, count))[0] = row


def _transpose_quads(rows: Sequence[Value], lanes: int) -> list[Value]:
    """Transpose the 4-by-4 block in each 128 bits of four vectors.

    No shuffle here crosses those 128 bits, which makes it the cheap kind.
    """

    def interleave(left: Value, right: Value, order: Sequence[int]) -> Value:
        """In each quad, take the elements in `order`: 0 to 3 are left's, and 4 to 7 right's."""
        in_first_quad = [index if index < QUAD else lanes + index - QUAD for index in order]
        picks = [start + index for start in range(0, lanes, QUAD) for index in in_first_quad]
        return left.pick(picks, right)

    # For the rows a, b, c and d, this gives [a0 b0 a1 b1, c0 d0 c1 d1] and the same of 2 and 3.
    halves = [
        [interleave(rows[row], rows[row + 1], order) for row in (0, 2)]
        for order in ((0, 4, 1, 5), (2, 6, 3, 7))
    ]
    return [
        interleave(upper, lower, order)
        for upper, lower in halves
        for order in ((0, 1, 4, 5), (2, 3, 6, 7))
    ]
