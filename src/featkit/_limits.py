"""Sizes beyond which input is refused. docs/input.md lists them; a test keeps it current."""

LINE_CHARACTERS = 65_536
RECORD_CHARACTERS = 2**24  # of a manifest or a config
KEY_BYTES = 4_096
FRAME_SAMPLES = 32_768
MEL_BINS = 2_048
COLUMNS = 2**20  # that a step gives
PITCH_CANDIDATES = 8_192
LOWEST_RATE = 100
HIGHEST_RATE = 1_000_000
CHANNELS = 1_024
UTTERANCE_FRAMES = 2**31 - 1  # An archive counts them in 32 bits.
MATRIX_BYTES = 8 * 2**30
TEXT_VECTOR_BYTES = 2**26
PICKLED_NUMBERS = 2**24  # in plain lists, as opposed to arrays
COMMAND_BYTES = 32 * 2**30  # of audio from one command
# On the int16 scale. Far larger samples would overflow the float32 power spectrum.
SAMPLE_PEAK = 1e12
JOBS = 1_024
PARTS = 10_000
