"""The one reader of FLAC (RFC 9639), with a decoder that is generated as machine code.

A file is a header and then frames. A frame holds a block of a few thousand samples, with a subframe
for each channel, and has its own number and checksums, so it can be found and decoded by itself.

| module         | its job                                                                  |
|----------------|--------------------------------------------------------------------------|
| `header.py`    | The header of the file, and of a frame, in Python                        |
| `decoder.py`   | How Python calls the decoder, and the fast path for many small files     |
| `reader.py`    | Any file as an `Audio`, which finds the frames of a range                |
| `kernel.py`    | The source of the decoder: jobs, frames and checksums                    |
| `subframes.py` | The source of the decoder: bits, subframes, residuals and prediction     |

The last two are imported only when there is no compiled decoder in the cache. The decoder checks
each frame's checksums, number, rate, depth and channels. The MD5 sum in the header is not checked.
"""
