import numpy as np
import pytest

from dyn_cli.frontend.media.audio import BYTES_PER_SECOND, decode_samples
from tests.support.media import encode_audio

TONE = (9000 * np.sin(np.arange(44100) / 9)).astype("h")
MP3 = encode_audio(TONE, "mp3", "libmp3lame")


@pytest.mark.parametrize(
    ("data", "seconds"),
    [
        (MP3 + MP3, 4),
        (MP3 + encode_audio(TONE, "mp3", "libmp3lame", rate=44100), 3),
        (MP3 + b"junk" * 500, 2),
        (MP3[:3000] + b"\xff" * 400 + MP3[3400:], 2),
    ],
    ids=["joined", "joined with another rate", "trailing junk", "glitch"],
)
def test_a_flaw_in_a_recording_costs_only_its_own_packets(data, seconds):
    assert len(decode_samples(data, 60)) / BYTES_PER_SECOND == pytest.approx(seconds, abs=0.5)
