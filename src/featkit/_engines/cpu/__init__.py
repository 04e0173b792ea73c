"""The CPU engine: a kernel that is generated for one frame size and this processor.

The kernel works on as many frames at once as a vector register has lanes, one frame in each lane.
All of its arithmetic therefore reads as scalar code, the FFT needs no shuffles, and a frame's
result does not depend on its neighbours.

`backend` calls the kernel, and `layout` is the memory that the two share. `kernel` and `fft` write
the kernel's code, and are imported only when it is not in the cache.
"""
