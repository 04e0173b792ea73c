"""From the place where a recording is kept to its samples.

An `AudioSource` (`sources.py`) says where a recording is. A `RecordingOpener` (`recordings.py`)
fetches its bytes, `formats.py` chooses a reader by those bytes, and the result is an `Audio`
(`base.py`), from which any range of samples can be read.

Each format has a module. featkit reads WAV, SPHERE and FLAC itself, and hands the rest to
libsndfile or FFmpeg. Both libraries pass over lost data in silence, so `mp3.py`, `ogg.py`, `mp4.py`
and `containers.py` check the structure of a file before a library sees it.
"""
