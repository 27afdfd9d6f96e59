"""Writes episodes in LeRobot's layouts, and makes scripted ones in the simulator."""

import io
import json
from dataclasses import dataclass

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from tests.support.cases import ROOT

REACH = ROOT / "tests/data/datasets/reach"  # written by LeRobot itself
DROID_CAMERAS = [f"observation.images.{name}_left" for name in ("wrist_image", "exterior_image_1", "exterior_image_2")]


@dataclass(frozen=True)
class Episode:
    task: str
    values: dict  # {feature: [frames, width]}
    images: dict  # {feature: uint8 [frames, H, W, 3]}

    def __len__(self):
        return len(next(iter(self.values.values())))


def scripted_episode(seed, frames=40):
    from evenstep_sim import cameras
    from evenstep_sim.env import ReachEnv
    from evenstep_sim.training.expert import expert_rows

    env, states, actions, views = ReachEnv(), [], [], []
    env.reset(seed=seed)
    for _ in range(frames):
        state, action = expert_rows(env.scene, env.target, env.joints, env.gripper)[:2]
        states.append(state)
        actions.append(action)
        views.append(cameras.views(env.scene, env.joints, env.gripper))
        env.advance(action)
    images = {key: np.stack([each[index] for each in views]) for index, key in enumerate(DROID_CAMERAS)}
    return Episode(env.prompt, {"observation.state": np.array(states), "action": np.array(actions)}, images)


def write_dataset(folder, episodes, version="v3.0", fps=15, videos=True):
    """Without `videos`, the images are PNG files inside the tables."""
    tasks, first = list(dict.fromkeys(each.task for each in episodes)), episodes[0]
    features = {key: {"dtype": "float32", "shape": rows.shape[1:]} for key, rows in first.values.items()}
    kind = "video" if videos else "image"
    features |= {key: {"dtype": kind, "shape": frames.shape[1:]} for key, frames in first.images.items()}
    tables = [_table(each, number, tasks.index(each.task), fps, videos) for number, each in enumerate(episodes)]
    write = _write_v3 if version == "v3.0" else _write_v2
    paths = write(folder, episodes, tables, tasks, list(first.images) * videos, fps)
    info = {"codebase_version": version, "fps": fps, "chunks_size": 1000, "features": features} | paths
    _made(folder / "meta/info.json").write_text(json.dumps(info))
    return folder


def _table(episode, number, task, fps, videos):
    frames = np.arange(len(episode))
    columns = {key: rows.astype(np.float32).tolist() for key, rows in episode.values.items()}
    for key, images in ({} if videos else episode.images).items():
        columns[key] = [{"bytes": _png(image), "path": "frame.png"} for image in images]
    columns |= {"timestamp": (frames / fps).astype(np.float32), "frame_index": frames}
    return pa.table(columns | {"episode_index": [number] * len(frames), "task_index": [task] * len(frames)})


def _write_v3(folder, episodes, tables, tasks, video_keys, fps):
    with pq.ParquetWriter(_made(folder / "data/chunk-000/file-000.parquet"), tables[0].schema) as writer:
        for table in tables:
            writer.write_table(table)
    starts = np.cumsum([0, *map(len, episodes)])[:-1]
    listing = {"episode_index": range(len(episodes)), "length": list(map(len, episodes)), "dataset_from_index": starts}
    for key in video_keys:
        frames = (frame for each in episodes for frame in each.images[key])
        _write_video(folder / f"videos/{key}/chunk-000/file-000.mp4", frames, fps)
        listing[f"videos/{key}/from_timestamp"] = starts / fps
    pq.write_table(pa.table(listing), _made(folder / "meta/episodes/chunk-000/file-000.parquet"))
    pq.write_table(
        pa.table({"task_index": range(len(tasks)), "__index_level_0__": tasks}), folder / "meta/tasks.parquet"
    )
    place = "chunk-{chunk_index:03d}/file-{file_index:03d}"
    return {"data_path": f"data/{place}.parquet", "video_path": f"videos/{{video_key}}/{place}.mp4"}


def _write_v2(folder, episodes, tables, tasks, video_keys, fps):
    for number, (episode, table) in enumerate(zip(episodes, tables, strict=True)):
        pq.write_table(table, _made(folder / f"data/chunk-000/episode_{number:06d}.parquet"))
        for key in video_keys:
            _write_video(folder / f"videos/chunk-000/{key}/episode_{number:06d}.mp4", episode.images[key], fps)
    listings = {
        "episodes": [
            {"episode_index": n, "tasks": [each.task], "length": len(each)} for n, each in enumerate(episodes)
        ],
        "tasks": [{"task_index": number, "task": task} for number, task in enumerate(tasks)],
    }
    for name, rows in listings.items():
        _made(folder / f"meta/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    chunk, episode = "chunk-{episode_chunk:03d}", "episode_{episode_index:06d}"
    return {"data_path": f"data/{chunk}/{episode}.parquet", "video_path": f"videos/{chunk}/{{video_key}}/{episode}.mp4"}


def _write_video(path, frames, fps):
    with av.open(str(_made(path)), "w") as file:
        repeatable = {"threads": "1", "x264-params": "cpu-independent=1"}
        stream = file.add_stream("libx264", fps, options={"g": "6", "crf": "18", "preset": "veryfast"} | repeatable)
        for index, pixels in enumerate(frames):
            if not index:
                stream.height, stream.width = pixels.shape[:2]
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")))
        file.mux(stream.encode())


def _png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _made(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
