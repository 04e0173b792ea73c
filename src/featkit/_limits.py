"""Sizes beyond which input is refused.

Each is far above what real data needs. Without them a damaged header, or a few kilobytes of gzip,
could ask for all of the machine's memory or time. docs/input.md lists them, and a test keeps that
list current.
"""

# Lists, manifests and configs

LINE_CHARACTERS = 65_536  # in a line of a list
RECORD_CHARACTERS = 2**24  # in a record of a manifest, or a line of a config
BLANK_RUN = 2**20  # characters of white space, or empty rows of a table, one after another
PROBLEMS = 100_000  # in a list, after which the rest of it is not read
JSON_DEPTH = 100  # objects and arrays within each other
TRANSFORMS = 32  # of a lhotse recording
PADDING_SAMPLES = 2**26  # by which a lhotse cut may be longer than all its tracks together
KEY_BYTES = 4_096

# Shards

PARQUET_PAGE_BYTES = 2**27  # once the page is unpacked
PARQUET_AUDIO_GROWTH = 16  # A larger page of audio may unpack to so many times its stored size.
TAR_TEXT_CHARACTERS = 2**27  # in all the transcripts that wait for their audio
TAR_PADDING_BYTES = 2**24  # of zeros after the last member

# Audio

LOWEST_RATE = 100
HIGHEST_RATE = 1_000_000
CHANNELS = 1_024
COMMAND_BYTES = 32 * 2**30  # of audio from one command
SAMPLE_PEAK = 1e12  # on the int16 scale. Far larger samples overflow the float32 power spectrum.

# Features

FRAME_SAMPLES = 32_768
MEL_BINS = 2_048
COLUMNS = 2**20  # that a step gives
PITCH_CANDIDATES = 8_192

# Tables

UTTERANCE_FRAMES = 2**31 - 1  # An archive counts frames in 32 bits.
MATRIX_BYTES = 8 * 2**30  # of one array from a pipe, an .npz or a text archive
TEXT_VECTOR_BYTES = 2**26  # in a line of integers in a text archive
PICKLED_NUMBERS = 2**24  # in a pickle of plain lists, as opposed to arrays
LILCOM_BYTES = 2**27  # of one matrix, once it is decoded
LILCOM_GROWTH = 256  # A larger one may decode to so many times its stored size.
MIXED_FEATURE_VALUES = 2**25  # in the stored features of a padded or mixed cut

# Jobs

JOBS = 1_024
PARTS = 10_000
