import cv2
import numpy as np
import pytest

from evenstep_ros.images import compressed_image, raw_image
from evenstep_ros.inputs import BadInput, Inputs
from tests.support.ros import image, joint_state, message

RGB = np.random.default_rng(0).integers(0, 256, (5, 6, 3), np.uint8)


@pytest.mark.parametrize("padding", [0, 1, 14])
@pytest.mark.parametrize(
    ("encoding", "channels", "conversion", "tolerance"),
    [
        ("rgb8", 3, None, 0),
        ("bgr8", 3, cv2.COLOR_BGR2RGB, 0),
        ("rgba8", 4, cv2.COLOR_RGBA2RGB, 0),
        ("bgra8", 4, cv2.COLOR_BGRA2RGB, 0),
        ("mono8", 1, cv2.COLOR_GRAY2RGB, 0),
        *((name, 2, cv2.COLOR_YUV2RGB_UYVY, 1) for name in ("uyvy", "yuv422")),  # OpenCV rounds in fixed point
        *((name, 2, cv2.COLOR_YUV2RGB_YUY2, 1) for name in ("yuyv", "yuv422_yuy2")),
    ],
)
def test_pixels_are_those_that_opencv_reads(encoding, channels, conversion, tolerance, padding):
    pixels = np.random.default_rng(1).integers(0, 256, (20, 30, channels), np.uint8)
    expected = pixels if conversion is None else cv2.cvtColor(pixels, conversion)
    actual = raw_image(image(1, pixels, encoding, padding))()
    assert (actual.dtype, actual.shape) == (np.uint8, expected.shape)
    assert abs(actual.astype(int) - expected).max() <= tolerance


@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize("pattern", ["rggb", "bggr", "gbrg", "grbg"])
def test_a_bayer_pattern_is_named_from_its_first_pixel(pattern, padding):
    colour = {"r": 200, "g": 90, "b": 20}
    mosaic = np.tile(np.uint8([colour[each] for each in pattern]).reshape(2, 2), (4, 5))
    assert (raw_image(image(1, mosaic, f"bayer_{pattern}8", padding))() == [200, 90, 20]).all()


@pytest.mark.parametrize("padding", [0, 6])
@pytest.mark.parametrize(("encoding", "red"), [("nv12", [90, 240]), ("nv21", [240, 90])])
def test_planar_colours_follow_the_rows_of_brightness(encoding, red, padding):
    """By BT.601, red is Y 81, U 90 and V 240, and black 16, 128 and 128."""
    planes = np.uint8([[81, 81, 16, 16]] * 4 + [[*red, 128, 128]] * 2)
    (given := image(1, planes, encoding, padding)).height = 4
    actual = raw_image(given)().astype(int)
    assert actual.shape == (4, 4, 3) and abs(actual - ([[255, 0, 0]] * 2 + [[0, 0, 0]] * 2)).max() <= 1


@pytest.mark.parametrize(
    "changes",
    [
        *({"encoding": name} for name in ("8UC3", "16UC1", "bayer_rggb16", "nv12", "", "rgba8")),
        *({"step": 0}, {"step": 19}, {"width": 7}, {"height": 0, "data": b""}, {"data": bytes(89)}),
        {"encoding": "yuyv", "width": 5},
        {"encoding": "nv12", "data": bytes(7 * 18)},  # an odd height
    ],
    ids=str,
)
def test_an_image_that_would_be_a_guess_is_refused(changes):
    vars(given := image(1, RGB)).update(changes)
    with pytest.raises(ValueError, match="got"):
        raw_image(given)


@pytest.mark.parametrize(
    "kind",
    ["jpeg", "jpg", "PNG", "", "rgb8; jpeg compressed bgr8", "bgra8; png compressed bgr8", "mono8; png compressed "],
)
def test_a_file_with_true_colours_is_passed_on(kind):
    assert compressed_image(message(1, format=kind, data=bytearray(b"file")))() == b"file"


@pytest.mark.parametrize(
    "kind",
    [
        "rgb8; jpeg compressed rgb8",
        "rgb8; jpeg compressed ",
        "bayer_rggb8; png compressed ",
        "16UC1; compressedDepth png",
        "h264",
    ],
)
def test_any_other_file_is_refused(kind):
    with pytest.raises(ValueError, match="got the format"):
        compressed_image(message(1, format=kind, data=b"file"))


def inputs_at(left=(10,), right=(10,), joints=(10,), history_s=()):
    """Each sample's value is its stamp's hundredths."""
    inputs = Inputs(["left", "right"], ["a", "b"], 0.3, 0.05, history_s)
    for camera, stamps in (("left", left), ("right", right)):
        for stamp in stamps:
            inputs.add_image(camera, image(stamp, np.full_like(RGB, round(stamp * 100) % 100)))
    for stamp in joints:
        value = round(stamp * 100) % 100
        inputs.add_joint_state(joint_state(stamp, {"other": 7, "b": -value, "a": value}))
    return inputs


def test_quicker_inputs_are_taken_from_the_moment_of_the_slowest():
    moment = inputs_at([10.1], np.arange(10, 10.3, 0.03), np.arange(10, 10.3, 0.01), (0.1, 0.05)).moment(10.3)
    assert moment.seconds == pytest.approx(10.1)
    assert {name: image()[0, 0, 0] for name, image in moment.pictures.items()} == {"left": 10, "right": 9}
    assert moment.positions.tolist() == [[0, 0], [5, -5], [10, -10]]


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({"right": []}, "camera right: nothing has come"),
        ({"right": [9.69]}, "camera right: the newest is 0.310 s old"),
        ({"joints": [9]}, "joint a: the newest is 1.000 s old"),
        ({"left": [0]}, "camera left: its header has no stamp"),
        ({"left": [1.7e9]}, "camera left: its stamp is .* in the future"),
        ({"right": [9.9]}, "camera right and camera left: their stamps are 0.100 s apart"),
        ({"history_s": [0.2]}, "joint a: there is a gap"),
    ],
)
def test_stale_or_scattered_inputs_give_no_moment(given, problem):
    with pytest.raises(BadInput, match=problem):
        inputs_at(**given).moment(10)


@pytest.mark.parametrize(
    ("names", "positions"), [(["a", "b"], [1.0]), (["a", "a"], [1.0, 2.0]), (["a"], [np.nan]), (["a"], [np.inf])]
)
def test_a_bad_message_is_not_passed_over_for_an_older_one(names, positions):
    inputs = inputs_at()
    inputs.add_joint_state(message(10.01, name=names, position=positions))
    with pytest.raises(BadInput, match="joint a: got"):
        inputs.moment(10.01)


def test_joints_may_come_in_several_messages_and_efforts_alone_are_ignored():
    inputs = inputs_at(joints=[])
    inputs.add_joint_state(joint_state(10, {"b": 2}))
    inputs.add_joint_state(joint_state(10, {"a": 1}))
    inputs.add_joint_state(message(10, name=["a"], position=[]))
    assert inputs.moment(10).positions.tolist() == [[1, 2]]


def test_samples_from_before_a_simulator_was_reset_are_forgotten():
    assert inputs_at([10.2, 2.01], [10.2, 2.01], [10.2, 2.01]).moment(2.01).positions.tolist() == [[1, -1]]
