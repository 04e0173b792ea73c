"""Constants that the engines share with the options. `--help` reads them without NumPy."""

# The value of a full-scale 16-bit sample. Kaldi computes its features on this scale.
INT16_SCALE = 32768.0
# Kaldi's floor under every logarithm: the epsilon of float32.
EPSILON = 2.0**-23
# The lowest floor that the kernels' logarithm can take: near the least normal float32.
LEAST_FLOOR = 1e-37
# The values of --backend.
BACKENDS = ("auto", "cpu", "triton", "torch", "torchaudio")
