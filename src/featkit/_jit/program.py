"""Functions, loops and memory of a program that is being written, and its compilation."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from featkit._jit.target import CpuTarget
from featkit._jit.values import F32, I64, LlvmType, Pointer, Value, constant, vector_type


class KernelProgram:
    """One LLVM module. The function named `kernel` is the one that Python calls."""

    def __init__(self, target: CpuTarget) -> None:
        self.target = target
        self._functions: dict[str, KernelFunction] = {}
        self.module = ir.Module()
        self.module.triple = llvm.get_process_triple()

    def function(self, name: str, arguments: int) -> "KernelFunction":
        self._functions[name] = KernelFunction(self, name, arguments)
        return self._functions[name]

    def add_each(self) -> None:
        """Write each(table, rows), which calls the kernel with each row as its arguments."""
        kernel, f = self._functions["kernel"], self.function("each", 2)
        width = len(kernel.arguments)
        with f.loop(0, f.arguments[1]) as index:
            row = f.arguments[0].pointer_to(I64) + index * width
            f.call(kernel, *(row[column] for column in range(width)))
        f.finish()

    def optimised(self) -> Any:
        machine = self.target.machine()
        self.module.data_layout = str(machine.target_data)
        module = llvm.parse_assembly(str(self.module))
        module.verify()
        # The generators vectorise and unroll for themselves; doing it again only costs time.
        tuning = llvm.create_pipeline_tuning_options(speed_level=1)
        tuning.loop_unrolling = tuning.loop_vectorization = tuning.loop_interleaving = False
        passes = llvm.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(module, passes)
        return module

    def compile(self) -> bytes:
        return bytes(self.target.machine().emit_object(self.optimised()))


class Variable:
    """A value that changes from one round of a loop to the next."""

    def __init__(self, slot: Pointer) -> None:
        self._slot = slot

    @property
    def value(self) -> Value:
        return self._slot[0]

    @value.setter
    def value(self, new: Value) -> None:
        self._slot[0] = new


class KernelFunction:
    """A function from 64-bit integers to one. Its body is written in the order of the calls."""

    def __init__(self, program: KernelProgram, name: str, arguments: int) -> None:
        self.lanes = program.target.lanes
        self.floats = vector_type(F32, self.lanes)
        self._module = program.module
        self._raw = ir.Function(self._module, ir.FunctionType(I64, [I64] * arguments), name)
        self._raw.attributes.add("nounwind")
        self._raw.attributes.add("noinline")
        # Else at 3% of stack addresses a spilled vector straddles a page, which costs 70% more.
        self._raw.attributes.alignstack = 4 * self.lanes
        self._builder = ir.IRBuilder(self._raw.append_basic_block())
        self.arguments = [Value(self._builder, argument) for argument in self._raw.args]

    def constant(self, kind: LlvmType, number: float) -> Value:
        return constant(self._builder, kind, number)

    def table(self, element: LlvmType, numbers: Sequence[float]) -> Pointer:
        """A read-only array that is compiled into the code."""
        kind = ir.ArrayType(element, len(numbers))
        stored = ir.GlobalVariable(self._module, kind, self._module.get_unique_name("table"))
        stored.initializer = kind([element(number) for number in numbers])
        stored.global_constant, stored.linkage = True, "private"
        return Pointer(self._builder, stored, kind).view(element)

    def local_array(self, element: LlvmType, count: int) -> Pointer:
        with self._builder.goto_entry_block():
            return Pointer(self._builder, self._builder.alloca(element, count), element)

    def variable(self, initial: Value) -> Variable:
        slot = self.local_array(initial.raw.type, 1)
        slot[0] = initial
        return Variable(slot)

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        """`for index in range(start, stop, step)`, when the kernel runs."""
        index = self.variable(self.constant(I64, 0).like(start))
        with self.repeat(lambda: index.value < stop):
            yield index.value
            index.value += step

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """`while condition()`, when the kernel runs."""
        test, body, after = (self._raw.append_basic_block() for _ in range(3))
        self._builder.branch(test)
        self._builder.position_at_end(test)
        self._builder.cbranch(condition().raw, body, after)
        self._builder.position_at_end(body)
        yield
        self._builder.branch(test)
        self._builder.position_at_end(after)

    def when(self, condition: Value, *, rarely: bool = False) -> AbstractContextManager[None]:
        likely = False if rarely else None
        block: AbstractContextManager[None] = self._builder.if_then(condition.raw, likely)
        return block

    def call(self, function: "KernelFunction", *arguments: Value) -> Value:
        return Value(self._builder, self._builder.call(function._raw, [a.raw for a in arguments]))

    def call_c(self, name: str, result: LlvmType, *arguments: Value | Pointer) -> Value:
        """Call a function of the C library."""
        signature = ir.FunctionType(result, [argument.raw.type for argument in arguments])
        function = self._module.globals.get(name) or ir.Function(self._module, signature, name)
        return Value(self._builder, self._builder.call(function, [a.raw for a in arguments]))

    def finish(self, result: Value | None = None) -> None:
        self._builder.ret(I64(0) if result is None else result.raw)
