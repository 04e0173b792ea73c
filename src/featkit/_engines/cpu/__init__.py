"""The CPU back end: a kernel that is generated for one frame size and this processor.

It works on as many frames at once as a vector register has lanes, one frame in each lane. All of
its arithmetic therefore reads as scalar code, the FFT needs no shuffles, and a frame's result does
not depend on its neighbours. `backend` calls the kernel; `kernel` is the outline of its source.
"""
