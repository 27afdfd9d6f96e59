"""Reading a segment of a long video, and files that are something between an image and a video."""

import io
from itertools import islice

import av
import numpy as np
import pytest
from PIL import Image

from evenstep_client.protocol.clips import ArrayClip, FileClip, open_clip
from evenstep_client.protocol.messages import InputError
from evenstep_client.protocol.world import task_to_proto, with_start
from tests.support.world import clip, pil

FRAMES = clip(60)
OPEN_GOP = {"x264-params": "keyint=10:min-keyint=10:open-gop=1:bframes=3:b-adapt=0"}


def encoded(container="mp4", codec="libx264", options=OPEN_GOP, first=0, pixels="yuv420p"):
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        stream = output.add_stream(codec, 15, options=options)
        stream.height, stream.width, stream.pix_fmt = *FRAMES.shape[1:3], pixels
        for time, each in enumerate(FRAMES, first):
            frame = av.VideoFrame.from_ndarray(each, "rgb24")
            frame.pts = time
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"first": -7},  # trimmed without encoding again, so an edit list hides its first frames
        {"options": {"x264-params": "keyint=10:intra-refresh=1"}},
        {"container": "matroska"},
        {"container": "avi"},
        {"container": "avi", "codec": "mpeg4", "options": {"bf": "2"}},
        {"container": "webm", "codec": "libvpx-vp9", "options": {"g": "10", "cpu-used": "8"}},
        {"container": "gif", "codec": "gif", "options": {}, "pixels": "rgb8"},
    ],
    ids=str,
)
def test_a_segment_has_the_frames_of_the_whole_file(how):
    data = encoded(**how)
    with av.open(io.BytesIO(data)) as file:
        whole = np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
    video = FileClip("video", data, 100)
    assert video.frame_count == len(whole) == 60 + how.get("first", 0)
    for start in (0, 1, 9, 10, 11, 19, 38, len(whole) - 1, -5, -100):
        assert np.array_equal(list(video.frames(start)), whole[start:]), start


def test_only_the_frames_from_the_last_keyframe_on_are_decoded():
    data = bytearray(intact := encoded())
    with av.open(io.BytesIO(data)) as file:
        packet = list(file.demux())[25]
    data[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    video = FileClip("video", bytes(data), 100)
    assert np.array_equal(list(video.frames(45)), list(FileClip("video", intact, 100).frames(45)))
    with pytest.raises(InputError, match="do not decode"):
        list(video)


@pytest.mark.parametrize("video", [FileClip("video", encoded(), 8), ArrayClip(FRAMES, max_frames=8)])
def test_the_limit_is_on_the_segment_that_is_read(video):
    assert len(list(video.frames(-8))) == len(list(islice(video.frames(20), 8))) == 8
    with pytest.raises(InputError, match="more than 8 frames"):
        list(video.frames(51))
    with pytest.raises(InputError, match="start_frame: got 60, but video ends before"):
        next(video.frames(60))


def test_decoding_can_be_cancelled_on_the_way_to_the_first_frame():
    calls_left = [1000]

    def check():
        calls_left[0] -= 1
        if not calls_left[0]:
            raise InterruptedError

    video = FileClip("video", encoded("avi"), 100, check)
    calls_left[0] = 20
    with pytest.raises(InterruptedError):
        next(video.frames(50))


def saved(kind, count):
    (first, *others), file = pil(FRAMES[:count]), io.BytesIO()
    first.save(file, kind, save_all=True, append_images=others)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["WEBP", "PNG"])
def test_an_animation_is_refused_rather_than_read_as_its_first_frame(kind):
    assert open_clip("video", saved(kind, 1), 9, lambda: None).frame_count == 1
    with pytest.raises(InputError, match=f"video: got an animated {kind}"):
        open_clip("video", saved(kind, 3), 9, lambda: None)
    with pytest.raises(InputError, match=f"controls.depth: got an animated {kind}"):
        task_to_proto({"controls": {"depth": Image.open(io.BytesIO(saved(kind, 3)))}})


def test_a_jpeg_with_a_second_image_inside_is_an_image():
    assert open_clip("video", saved("MPO", 2), 9, lambda: None).frame_count == 1


def test_a_heif_photo_is_not_taken_for_a_video():
    photo = saved("AVIF", 1)
    assert with_start("ForwardDynamics", {"image": photo}) == {"image": photo}
    with pytest.raises(InputError, match="got a HEIC or AVIF file"):
        open_clip("controls.depth", photo, 9, lambda: None)


@pytest.mark.parametrize("batch", [FRAMES[None], [FRAMES[:5], FRAMES[5:10]]])
def test_a_batch_of_videos_is_refused_rather_than_read_as_their_last_frames(batch):
    with pytest.raises(InputError, match="video: got a batch of videos"):
        task_to_proto({"video": batch})
