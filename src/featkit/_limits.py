"""Sizes beyond which input is refused. docs/input.md lists them; a test keeps it current."""

LINE_CHARACTERS = 65_536
RECORD_CHARACTERS = 2**24  # of a manifest or a config
BLANK_RUN = 2**20  # characters of white space, or empty rows of a table, one after another
PROBLEMS = 100_000  # in a list, after which the rest of it is not read
JSON_DEPTH = 100
TRANSFORMS = 32  # of a lhotse recording
PARQUET_PAGE_BYTES = 2**27
PARQUET_AUDIO_GROWTH = 16  # A larger page of audio may unpack to so many times its stored size.
TAR_TEXT_CHARACTERS = 2**27  # of all the texts that wait for their audio
TAR_PADDING_BYTES = 2**24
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
