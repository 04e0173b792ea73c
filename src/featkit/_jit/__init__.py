"""Machine code for the processor at hand, written from Python and built with LLVM."""
