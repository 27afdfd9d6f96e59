"""Prompt files, action files and NVIDIA's specs, from the command line to the task that is sent."""

import json
from pathlib import Path

import numpy as np
import pytest
import typer

from evenstep_client import Generation
from evenstep_client.protocol.world import task_to_proto, with_start
from evenstep_client.v1 import world_model_pb2 as pb
from evenstep_policy.errors import EvenstepError
from evenstep_service.commands import app
from tests.support.server import environment

COMMAND = typer.main.get_command(app)
SCENE = {"subjects": [{"description": "a café's teapot"}], "fps": 24}
ROWS = np.arange(16.0).reshape(8, 2).tolist()
MP4 = b"\0\0\0\x20ftypisom"
ROBOT = {"domain_name": "pusht", "vision_path": "start.mp4", "action_path": "plan.json"}


@pytest.fixture
def sent(monkeypatch, tmp_path):
    """Runs the command up to the call, and gives the call's name and its task."""
    calls = []

    def ask(job, *_):
        calls.append((job.rpc, task_to_proto(with_start(job.rpc, job.inputs) | job.options)))
        return Generation("", 0, 1, 0, "")

    def run(words="", **files):
        for name, content in files.items():
            data = content if isinstance(content, bytes) else json.dumps(content).encode()
            Path(name.replace("_", ".")).write_bytes(data)
        output = [] if "--output" in words else ["--output", "a.mp4"]
        COMMAND.main(["generate", "--server", "unused", *output, *words.split()], standalone_mode=False)
        return calls[-1]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.environ", environment())
    monkeypatch.setattr("evenstep_service.commands.generate.job.Job.ask", ask)
    Path("start.mp4").write_bytes(MP4)
    Path("plan.json").write_text(json.dumps(ROWS))
    return run


def rows_of(task):
    return [list(row.values) for row in task.actions]


def test_every_option_of_the_api_has_a_keyword_and_a_flag(sent):
    words = """--size 64x48 --frames 9 --fps 10 --num-steps 2 --guidance 2 --guidance-interval 1 2 --shift 2
        --describe-format --no-system-prompt --clean-latent-frames 0 2 --from-end --control-guidance 2 --chunk-frames 5
        --domain-name 7 --action-width 2 --action-chunk-size 4 --action-offset 0 --resolution 256 --view wrist_view
        --start-frame 3 --step-cache-threshold 0.1 --num-outputs 2 --system-text hello --describe-duration
        --no-describe-resolution --negative-format same --aspect-ratio 4:3 --sound-duration 1.5 --control-weight edge=2
        --control-guidance-interval 0 900 --edge-threshold low --blur-strength high --overlap-frames 2 --source-frames 1
        --no-describe-controls --no-share-positions --show-controls --show-source --action-fps 20 --robot-units"""
    options = sent(words)[1].options
    assert {field.name for field, _ in options.ListFields()} == set(pb.GenerationOptions.DESCRIPTOR.fields_by_name)
    assert (dict(options.control_weights), options.control_guidance_interval.high) == ({"edge": 2}, 900)
    assert (options.output_count, options.sound_duration_s, options.share_positions) == (2, 1.5, False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_file_gives_its_content_however_it_was_saved(sent, encoding):
    indented = json.dumps(SCENE, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    files = {"p_json": indented.encode(encoding), "n_txt": "flou,\r\nsaccadé\r\n".encode(encoding)}
    task = sent("--prompt-file p.json --negative-prompt-file n.txt", **files)[1]
    assert (task.prompt, task.negative_prompt) == (json.dumps(SCENE), "flou,\nsaccadé")
    assert task_to_proto({"prompt": SCENE}).prompt == task.prompt


def test_a_prompt_that_names_a_file_stays_text_and_gets_a_warning(sent, caplog):
    assert sent("--prompt teapot")[1].prompt == "teapot" and not caplog.text
    assert sent("--prompt plan.json")[1].prompt == "plan.json"
    assert "use --prompt-file or --negative-prompt-file" in caplog.text


@pytest.mark.parametrize(
    ("plan", "options"),
    [
        (ROWS, {}),
        ({"data": ROWS, "shape": [8, 2], "dtype": "float32"}, {}),
        ({"data": np.ravel(ROWS).tolist(), "shape": [1, 8, 2]}, {}),
        (
            {"action_chunks": [ROWS[:4], ROWS[4:]], "num_chunks": 2, "fps": 10, "view_point": "wrist_view"},
            {"action_chunk_size": 4, "fps": 10, "view": "wrist_view"},
        ),
        ({"actions": ROWS, "action_space": "joint_pos", "rate_hz": 15, "seed": 3}, {"robot_units": True, "fps": 15}),
    ],
)
def test_an_action_file_gives_its_rows_and_what_it_says_of_them(sent, plan, options):
    rpc, task = sent("--actions p.json --image start.mp4", p_json=plan)
    assert (rpc, rows_of(task), task.options) == ("ForwardDynamics", ROWS, pb.GenerationOptions(**options))
    assert task.video.encoded == MP4 and not task.HasField("image") and not task.HasField("seed")


def test_flags_beat_an_action_file(sent):
    plan = {"action_chunks": [ROWS], "prompt": "wipe", "fps": 10}
    assert sent("--actions p.json", p_json=plan)[1].prompt == "wipe"
    task = sent("--actions p.json --prompt push --fps 5")[1]
    assert (task.prompt, task.options.fps) == ("push", 5)


def test_a_transfer_spec_finds_its_files_beside_itself(sent):
    Path("specs").mkdir()
    spec = {
        "name": "two",
        "model_mode": "video2video",
        "resolution": "720",
        "aspect_ratio": "4,3",
        "num_frames": 121,
        "num_video_frames_per_chunk": 61,
        "negative_metadata_mode": "none",
        "negative_prompt_keep_metadata": False,
        "prompt_path": "../p.json",
        "edge": {"control_path": "../start.mp4", "preset_edge_threshold": "medium", "weight": 3},
        "blur": {"preset_blur_strength": "high"},
        "vision_path": "../start.mp4",
        "seed": 0,
        "sigma_max": None,
    }
    rpc, task = sent("--spec specs/s.json --control-weight blur=2", p_json=SCENE, **{"specs/s_json": spec})
    assert (rpc, task.prompt, task.video.encoded, task.HasField("seed")) == ("Generate", json.dumps(SCENE), MP4, True)
    assert {each.kind: each.video.encoded for each in task.controls} == {"edge": MP4, "blur": b""}
    assert task.options == pb.GenerationOptions(
        resolution="720",
        aspect_ratio="4,3",
        frame_count=121,
        chunk_frames=61,
        negative_format="none",
        describe_format=True,
        blur_strength="high",
        control_weights={"edge": 3, "blur": 2},
    )
    small = sent("--spec specs/s.json --size 64x48 --frames 5")[1].options
    assert (small.width_px, small.frame_count, small.resolution, small.aspect_ratio) == (64, 5, "", "")


@pytest.mark.parametrize(
    ("mode", "rpc", "rows", "more"),
    [
        ("forward_dynamics", "ForwardDynamics", ROWS, {}),
        ("inverse_dynamics", "InverseDynamics", [], {"frame_count": 17}),
        ("wam", "PredictActions", [], {}),
    ],
)
def test_an_action_spec_has_the_frameworks_defaults(sent, caplog, mode, rpc, rows, more):
    output = "a.mp4" if rows else "a.json"
    called, task = sent(f"--spec s.json --output {output}", s_json=ROBOT | {"model_mode": mode, "image_size": 480})
    expected = pb.GenerationOptions(
        domain_name="pusht", resolution="480", shift=10, action_chunk_size=16, fps=24, **more
    )
    assert (called, rows_of(task), task.video.encoded, task.options) == (rpc, rows, MP4, expected)
    assert ("action_path is not read" in caplog.text) == (not rows)


def test_a_specs_defaults_give_way_to_its_action_file_and_follow_the_flags(sent):
    plan = {"action_chunks": [ROWS], "fps": 10, "image_size": 480}
    options = sent("--spec s.json", s_json=ROBOT | {"model_mode": "forward_dynamics"}, plan_json=plan)[1].options
    assert (options.action_chunk_size, options.fps, options.resolution, options.shift) == (8, 10, "480", 10)
    assert not sent("--spec s.json --robot-units", plan_json=ROWS)[1].options.HasField("fps")
    labels = ROBOT | {"model_mode": "inverse_dynamics"}
    assert sent("--spec s.json --action-chunk-size 32 --output a.json", s_json=labels)[1].options.frame_count == 33
    assert sent("--spec s.json --frames 99 --output a.json")[1].options.frame_count == 99


def test_an_address_stands_for_the_file_of_its_name_beside_the_spec_or_for_a_flag(sent):
    with pytest.raises(EvenstepError, match=r"vision_path: an address is never downloaded; save \S+ as other.mp4"):
        sent("--spec s.json", s_json={"vision_path": "https://example.invalid/x/other.mp4?raw=1"})
    assert sent("--spec s.json --video start.mp4")[1].video.encoded == MP4
    assert sent("--spec s.json", other_mp4=b"other")[1].video.encoded == b"other"


def test_a_sample_is_chosen_from_a_batch_by_its_name(sent):
    lines = b'{"name": "first", "prompt": "a"}\r\n\r\n{"prompt": "b"}\r\n'
    with pytest.raises(EvenstepError, match="--sample: missing; need one of first, s_1"):
        sent("--spec s.jsonl", s_jsonl=lines)
    assert [sent(f"--spec s.jsonl --sample {name}")[1].prompt for name in ("first", "s_1")] == ["a", "b"]


@pytest.mark.parametrize(
    ("words", "content", "cause"),
    [
        ("--spec f.json", {"sigma_max": 80, "model": "x"}, "sigma_max: unknown key"),
        ("--spec f.json", {"num_step": 3}, "did you mean num_steps"),
        ("--spec f.json", {"depth": {"preset_edge_threshold": "low"}}, "depth.preset_edge_threshold: unknown key"),
        ("--spec f.json", {"normalize_cfg": True}, "normalize_cfg: got True, need false, as evenstep does not have"),
        ("--spec f.json", {"model_mode": "reasoner"}, "model_mode: got 'reasoner'"),
        ("--spec f.json", {"model_mode": "image2video"}, "vision_path: missing"),
        ("--spec f.json", {"model_mode": "text2video", "vision_path": "a.png"}, "vision_path: text2video takes no"),
        ("--spec f.json", {"prompt": "a", "prompt_path": "b"}, "prompt_path: cannot be combined with prompt"),
        ("--spec f.json", {"edge": {"control_path": "a\0"}}, "edge.control_path: got .*, need the name of a file"),
        ("--spec f.json", {"edge": "a.mp4"}, "edge: got 'a.mp4', need a JSON object"),
        ("--spec f.json", {"max_frames": 9}, "max_frames: only a transfer"),
        ("--spec f.json", {"condition_video_keep": "end"}, "need one of first, last"),
        ("--spec f.json", {"image_size": 256}, "image_size: only the modes with actions"),
        ("--spec f.json", {"num_frames": "many"}, r"frames: got text.*\(num_frames in f.json\)"),
        ("--spec f.json", b'{"seed": 1, "seed": 2}', "'seed' 2 times"),
        ("--spec f.json --predict-actions", {}, "each choose the mode"),
        ("--prompt-file f.json", b'{"subjects": [],}', "need a JSON object"),
        ("--prompt-file f.json", b" \n", "is empty"),
        ("--prompt-file f.json", "café".encode("cp1252"), "not UTF-8"),
        ("--prompt-file f.json --prompt a", {}, "need one or the other"),
        ("--actions f.json", {"plan": ROWS}, "need exactly one of action_chunks, data, actions"),
        ("--actions f.json", {"data": ROWS, "shape": [2, 8]}, "actions.shape: got"),
        ("--actions f.json", {"action_chunks": [ROWS], "num_chunks": 2}, r"need \[num_chunks"),
        ("--actions f.json", {"action_chunks": [ROWS, ROWS[:3]]}, "as many in every row"),
        ("--actions f.json", {"actions": ROWS, "action_space": "midtrain"}, "got poses"),
    ],
)
def test_a_file_that_would_be_misread_is_refused_by_name(sent, words, content, cause):
    with pytest.raises(EvenstepError, match=cause):
        sent(words, f_json=content)
