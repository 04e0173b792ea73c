"""Steps: what a front end does to the samples before an engine, and to the frames after it.

`base` says what a `Step` is. Each step is one class with all its forms side by side: `read` on
NumPy arrays, `on_tensors` in torch, and where NumPy is too slow a kernel in the same module.

- `resample` and `transforms` have the steps that options turn on, such as --subtract-mean.
- `deltas`, `cmvn`, `projection`, `rearrange` and `voicing` have the steps of --then, each beside
  the `StepProgram` that declares Kaldi's name and options for it.
- `parsing` turns the text of a --then into its step, and `files` opens the files that it names.

To add a step for --then, write its `Step` and its `StepProgram` in one module, as `rearrange`
does, and give it a row in `options.STEP_MODULES`. It then serves the commands, `featkit kaldi`,
`FrontEnd`, streams and the datasets, and with `on_tensors` also `FrontEnd.module()`.
It must be one of Kaldi's programs. A step that Kaldi lacks is an option, as in `transforms`.
"""
