"""Machine code for the processor at hand, written from Python and built with LLVM.

The hot loops, such as the FFT and the FLAC decoder, are kernels. A kernel's source is an ordinary
Python function that writes LLVM instructions as it runs, so it can unroll loops and fold constants
for one frame size and one vector width. No C compiler is needed, and the result is cached on disk.

    def generate(program, count):              # in the module featkit.x
        f = program.function("kernel", 1)
        numbers = f.arguments[0].pointer_to(F32)
        with f.loop(0, count) as i:
            numbers[i] = numbers[i] * 2
        f.finish()

    loader.load("featkit.x", 80, 1)(address_of(array))

To run a kernel:     loader, arena, target
To write a kernel:   program, values. These import llvmlite's builder, which a run with a warm cache
                     never needs, so a kernel's caller must not import them at its top.
"""
