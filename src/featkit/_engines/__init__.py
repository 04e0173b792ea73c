"""The engines: what turns samples at one rate into a row of features for each frame.

`plan` describes that work as a `Plan`, and says what a `Backend` is. An engine knows a plan and no
option or preset. There are three engines, which agree within the tolerances of `compare`:

- `cpu/` generates machine code for this processor.
- `torch_engine` uses torch's own operations, on any device and with gradients.
- `cuda/triton_engine` is one fused GPU kernel. The rest of `cuda/` feeds a GPU from host memory.

All three take their dither from `dither`. The first two take PLP from `linear_prediction`.
"""
