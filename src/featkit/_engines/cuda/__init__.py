"""The back ends on torch. The same code runs on a CPU, which is how most of it is tested.

An engine (`torch_engine`, `triton_engine`) turns a ragged batch on a device into rows on that
device. `self_check` hands out engines that have passed it. `staging` feeds them from host
memory for the commands, and `tensors` from tensors for `featkit.fbank`. `devices` opens a back
end on the card that `seats` gives this process, with the CPU as its `fallback`.
"""
