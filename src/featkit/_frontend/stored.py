"""The record of a front end that a pack keeps."""

from featkit._frontend.recorded import RecordedFrontEnd
from featkit._frontend.settings import ExtractionSettings


def as_recorded(settings: ExtractionSettings) -> RecordedFrontEnd:
    features = settings.features
    config = settings.front.config()
    if features.sample_frequency:  # The pipeline rounds the frame shift to whole samples.
        return RecordedFrontEnd(features.name, settings.front.pipeline().frame_seconds, config)
    return RecordedFrontEnd(features.name, features.frame_seconds, config)
