"""The options of compute-kaldi-pitch-feats and of process-kaldi-pitch-feats.

Each group's docstring is its heading in --help, which reads this module without NumPy.
"""

from featkit._frontend.options import exact_pitch_frames
from featkit._options.declare import OptionError, Options, option, option_group


@option_group
class PitchTrackerOptions(Options):
    """Tracker"""

    frame_length: float = option(25.0, "Length of a frame, in milliseconds.", low=0, high=1e6)
    frame_shift: float = option(10.0, "Step between frames, in milliseconds.", low=0, high=1e6)
    snip_edges: bool = option(
        True, "Keep only frames that fit in the audio. If false, one for each step."
    )
    min_f0: float = option(50.0, "The lowest pitch to look for, in Hz.", low=1)
    max_f0: float = option(400.0, "The highest.", low=1)
    soft_min_f0: float = option(10.0, "How much low pitch is disfavoured, in Hz.", low=0, high=1e6)
    penalty_factor: float = option(0.1, "The cost of a change of pitch.", low=0, high=1e6)
    delta_pitch: float = option(
        0.005, "From one candidate to the next, as a share.", low=1e-6, high=1
    )
    nccf_ballast: float = option(7000.0, "How much less quiet frames count.", low=0, high=1e9)
    resample_frequency: int = option(4000, "The rate to work at.", low=100, high=48_000)
    exact_pitch_frames: bool = exact_pitch_frames()
    lowpass_cutoff: float = option(1000.0, "Of the filter before that, in Hz.", low=10)
    lowpass_filter_width: int = option(1, "Its zero crossings on each side.", low=1, high=100)
    upsample_filter_width: int = option(
        5, "Those of the filter that interpolates between lags.", low=1, high=100
    )
    preemphasis_coefficient: float = option(0.0, "Pre-emphasis; 0 for none.", low=0, high=1)


@option_group
class OnlinePitchOptions(Options):
    """As in Kaldi's online decoders"""

    frames_per_chunk: int = option(
        0, "Know the loudness only of the chunks so far; 0 is one chunk.", low=0, high=10**9
    )
    recompute_frame: int = option(
        500, "At this frame, search again with the loudness known by then.", low=0, high=10**9
    )
    nccf_ballast_online: bool = option(False, "Know the loudness only up to each frame.")
    simulate_first_pass_online: bool = option(
        False, "Keep each frame as it was first decided, after its chunk."
    )
    max_frames_latency: int = option(0, "Frames that such a decision may wait.", low=0, high=10**9)


@option_group
class ProcessPitchOptions(Options):
    """Processing"""

    add_pov_feature: bool = option(True, "A column for how voiced the frame is.")
    add_normalized_log_pitch: bool = option(True, "One for log pitch, less its mean nearby.")
    add_delta_pitch: bool = option(True, "One for the slope of log pitch.")
    add_raw_log_pitch: bool = option(False, "One for log pitch.")
    pov_scale: float = option(2.0, "Multiplies the first.", low=-1e15, high=1e15)
    pov_offset: float = option(0.0, "Is then added to it.", low=-1e15, high=1e15)
    pitch_scale: float = option(2.0, "Multiplies the second.", low=-1e15, high=1e15)
    normalization_left_context: int = option(75, "Frames before, in its mean.", low=0, high=10**6)
    normalization_right_context: int = option(75, "Frames after.", low=0, high=10**6)
    delta_pitch_scale: float = option(10.0, "Multiplies the third.", low=-1e15, high=1e15)
    delta_window: int = option(2, "Frames on each side, for that slope.", low=1, high=999)
    delta_pitch_noise_stddev: float = option(
        0.005, "Standard deviation of the noise added to it.", low=0, high=1e15
    )
    seed: int = option(
        0,
        "Seeds that noise, together with each utterance's key.",
        low=-(2**53),
        high=2**53,
        in_kaldi=False,
    )
    srand: int = option(0, "", low=-(2**53), high=2**53, hidden=True, if_set=True)  # Kaldi's name
    delay: int = option(0, "Repeat the first frame so many more times.", low=0, high=10**6)

    @property
    def processed_columns(self) -> int:
        """The number of columns that process-kaldi-pitch-feats gives."""
        count = (
            self.add_pov_feature
            + self.add_normalized_log_pitch
            + self.add_delta_pitch
            + self.add_raw_log_pitch
        )
        if not count:
            raise OptionError("no column of pitch is left", "Add one, such as --add-pov-feature.")
        return count
