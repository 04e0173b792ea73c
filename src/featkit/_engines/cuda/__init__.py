"""Features on a GPU. The same code runs with torch on a CPU, which is how most of it is tested.

- `devices` opens a back end on the GPU that `gpu_assignment` gives this process, and falls back
  to the CPU for `--device auto`.
- `staging` is that back end. It carries batches from host memory through an engine and back.
- `self_check` hands out an engine, Triton's or torch's, only after it has got a probe right.
- `triton_engine` makes the tables of the fused kernel in `triton_kernel`, and launches it.
"""
