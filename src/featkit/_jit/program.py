"""The functions, loops and memory of a kernel that is being written, and its compilation.

A generator's own `if` and `for` run while the kernel is written, and so choose and unroll its code.
`KernelFunction.when`, `loop` and `repeat` are the ones that run when the kernel does. By convention
a generator calls the function that it is writing `f`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from featkit._jit.target import CpuTarget
from featkit._jit.values import (
    F32,
    I64,
    LlvmType,
    Pointer,
    Value,
    call_external,
    constant,
    vector_type,
)


class KernelProgram:
    """One LLVM module. Its function named `kernel` is the one that Python calls."""

    def __init__(self, target: CpuTarget) -> None:
        self.target = target
        self.module = ir.Module()
        self.module.triple = llvm.get_process_triple()
        self._functions: dict[str, KernelFunction] = {}

    def function(self, name: str, arguments: int) -> "KernelFunction":
        """Begin a function of so many arguments."""
        self._functions[name] = KernelFunction(self, name, arguments)
        return self._functions[name]

    def add_each(self) -> None:
        """Write each(table, row_count), which calls the kernel with each row as its arguments."""
        kernel = self._functions["kernel"]
        width = len(kernel.arguments)
        f = self.function("each", 2)
        table, row_count = f.arguments
        with f.loop(0, row_count) as index:
            row = table.pointer_to(I64) + index * width
            f.call(kernel, *(row[column] for column in range(width)))
        f.finish()

    def optimised(self) -> Any:
        """The module after LLVM's passes. Print it to see what a generator has written."""
        machine = self.target.machine()
        self.module.data_layout = str(machine.target_data)
        module = llvm.parse_assembly(str(self.module))
        module.verify()
        # The generators vectorise and unroll for themselves, and doing it again only costs time.
        tuning = llvm.create_pipeline_tuning_options(speed_level=1)
        tuning.loop_unrolling = tuning.loop_vectorization = tuning.loop_interleaving = False
        passes = llvm.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(module, passes)
        return module

    def compile(self) -> bytes:
        """The program as an object file."""
        return bytes(self.target.machine().emit_object(self.optimised()))


class Variable:
    """A place for a `Value` that changes as the kernel runs, as in `total.value += sample`.

    A `Value` itself is fixed. LLVM keeps a variable in a register where it can.
    """

    def __init__(self, slot: Pointer) -> None:
        self._slot = slot

    @property
    def value(self) -> Value:
        return self._slot[0]

    @value.setter
    def value(self, new: Value) -> None:
        self._slot[0] = new


class KernelFunction:
    """A function that takes and returns 64-bit integers, which may be addresses.

    Its body is written in the order of the calls to this object and to its values. The last call
    must be `finish`.
    """

    def __init__(self, program: KernelProgram, name: str, arguments: int) -> None:
        self.lanes = program.target.lanes
        self.floats = vector_type(F32, self.lanes)  # the type of one full vector register
        self._module = program.module
        self._raw = ir.Function(self._module, ir.FunctionType(I64, [I64] * arguments), name)
        self._raw.attributes.add("nounwind")
        self._raw.attributes.add("noinline")
        # Without this, at 3% of stack addresses a spilled vector straddles two pages, and the
        # kernel takes 70% longer.
        self._raw.attributes.alignstack = 4 * self.lanes
        self._builder = ir.IRBuilder(self._raw.append_basic_block())
        self.arguments = [Value(self._builder, argument) for argument in self._raw.args]

    # Data

    def constant(self, kind: LlvmType, number: float) -> Value:
        """A number of this type. A vector has it in every lane."""
        return constant(self._builder, kind, number)

    def table(self, element: LlvmType, numbers: Sequence[float]) -> Pointer:
        """A read-only array that is compiled into the code."""
        array_type = ir.ArrayType(element, len(numbers))
        table = ir.GlobalVariable(self._module, array_type, self._module.get_unique_name("table"))
        table.initializer = array_type([element(number) for number in numbers])
        table.global_constant = True
        table.linkage = "private"
        return Pointer(self._builder, table, array_type).view(element)

    def local_array(self, element: LlvmType, count: int) -> Pointer:
        """An uninitialised array on the stack. It is allocated once, even within a loop."""
        with self._builder.goto_entry_block():
            return Pointer(self._builder, self._builder.alloca(element, count), element)

    def variable(self, initial: Value) -> Variable:
        slot = self.local_array(initial.raw.type, 1)
        slot[0] = initial
        return Variable(slot)

    # Control flow

    def when(self, condition: Value, *, rarely: bool = False) -> AbstractContextManager[None]:
        """`if condition`, when the kernel runs. `rarely` keeps the block out of the fast path."""
        likely = False if rarely else None
        block: AbstractContextManager[None] = self._builder.if_then(condition.raw, likely)
        return block

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        """`for index in range(start, stop, step)`, when the kernel runs. `step` is positive."""
        index = self.variable(self.constant(I64, 0).like(start))
        with self.repeat(lambda: index.value < stop):
            yield index.value
            index.value += step

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """`while condition()`, when the kernel runs. `condition` is called once, to write it."""
        test, body, after = (self._raw.append_basic_block() for _ in range(3))
        self._builder.branch(test)
        self._builder.position_at_end(test)
        self._builder.cbranch(condition().raw, body, after)
        self._builder.position_at_end(body)
        yield
        self._builder.branch(test)
        self._builder.position_at_end(after)

    def call(self, function: "KernelFunction", *arguments: Value) -> Value:
        """Call another function of the same program."""
        operands = [argument.raw for argument in arguments]
        return Value(self._builder, self._builder.call(function._raw, operands))

    def call_c(self, name: str, result: LlvmType, *arguments: Value | Pointer) -> Value:
        """Call a function of the C library, which returns the type `result`."""
        operands = [argument.raw for argument in arguments]
        return Value(self._builder, call_external(self._builder, name, result, operands))

    def finish(self, result: Value | None = None) -> None:
        """End the function, which returns `result`, or else 0."""
        self._builder.ret(I64(0) if result is None else result.raw)
