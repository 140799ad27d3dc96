import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from cascade_hqp import load_detection_dataset
from cascade_hqp.core.errors import InputError
from cascade_hqp.data.formats.project import ImageRecord, VideoFrame, group_frames
from cascade_hqp.io.video import read_frames
from cascade_hqp.structures.detections import Detections
from cascade_hqp.teach import job_process, video_job
from cascade_hqp.teach.sources import Source
from cascade_hqp.teach.videos import select_diverse_frames
from tests.support.teaching import ColorModels, create_box, run_teach_server, wait_until, write_video

# Three still scenes, which start at the frames 0, 3 and 12.
LEFTS = [10] * 3 + [80] * 9 + [150] * 2


def test_selects_frames_by_farthest_point_sampling():
    thumbnails = np.array([[0], [1], [100], [200], [150], [199]], dtype=np.uint8)
    assert select_diverse_frames(thumbnails, 3) == [0, 3, 2]
    assert select_diverse_frames(thumbnails, 9) == [0, 3, 2, 4]


def test_groups_chains_of_neighbouring_frames_by_video():
    times = [("a", 0), ("a", 0.8), ("a", 1.6), ("a", 3), ("b", 3)]
    frames = [VideoFrame(video="v", video_id=id_, index=int(10 * time), seconds=time) for id_, time in times]
    groups = group_frames(ImageRecord(name="a", frame=frame) for frame in reversed(frames))
    assert [groups[frame] for frame in frames] == ["a-0", "a-0", "a-0", "a-30", "b-30"]


def test_offers_one_frame_of_each_scene_and_stores_its_source(tmp_path):
    path = write_video(tmp_path / "clip.mp4", LEFTS)
    with run_teach_server(path, models=ColorModels(phrases=["square"])) as client:
        image_ids = list(client.get_image_ids().values())
        frames = [client.get(f"images/{image_id}")["frame"] for image_id in image_ids]
        assert [LEFTS[frame["index"]] for frame in frames] == [10, 80, 150]
        assert [frame["seconds"] for frame in frames] == [frame["index"] / 5 for frame in frames]
        client.post(f"images/{image_ids[1]}/edits", put=[create_box("a", (80, 10, 100, 30))], confirmed=True)
    assert load_detection_dataset("project")["train"][0]["group"].endswith(f"-{frames[1]['index']}")

    # The frames are extracted again, from a directory that has the video under another name.
    shutil.rmtree("project/.cascade-hqp")
    (tmp_path / "videos").mkdir()
    path.rename(tmp_path / "videos" / "renamed.mp4")
    with run_teach_server(tmp_path / "videos") as client:
        assert client.get("status")["states"] == {"confirmed": 1, "new": 2}
        assert client.get(f"images/{image_ids[1]}")["frame"] == frames[1]


def test_rejects_unreadable_video(tmp_path):
    (tmp_path / "clip.mp4").write_bytes(b"not a video")
    with pytest.raises(InputError, match=r"clip\.mp4"):
        Source.read(str(tmp_path / "clip.mp4"), Path("project"))


class ConstantDetector:
    class_names = ("square",)

    def __call__(self, image):
        boxes = torch.tensor([[0.0, 50, 20, 70], [100, 50, 120, 70]])
        return [Detections(boxes, torch.tensor([0.75, 0.25]), torch.tensor([0, 0]))]


def test_labels_every_frame_and_keeps_confirmed_labels(tmp_path, job_outcome_path, monkeypatch):
    monkeypatch.setattr(video_job.Detector, "from_pretrained", lambda *_: ConstantDetector())
    path = write_video(tmp_path / "clip.mp4", LEFTS)
    with run_teach_server(path, models=ColorModels(phrases=["square"])) as client:
        image_id = client.get_image_ids()["clip.mp4-000000.jpg"]
        client.post(f"images/{image_id}/edits", put=[create_box("a", (10, 10, 30, 30))], confirmed=True)
        wait_until(lambda: client.get("status")["loaded"])
        client.post("jobs/video", confidence=0.5)
        wait_until(lambda: client.get("status")["job"]["total"])
        job_directory = shutil.copytree(next(Path("project").rglob("request.json")).parent, Path("job"))

    assert job_process.run_job(job_directory) == 0

    lines = list(map(json.loads, Path("job/output/labels.jsonl").read_text().splitlines()))
    assert [(line["frame"], line["confirmed"]) for line in lines] == [(i, i == 0) for i in range(14)]
    assert lines[0]["boxes"] == [{"label": "square", "xyxy": [10, 10, 30, 30], "score": None}]
    assert lines[5] == {
        "video": "clip.mp4",
        "frame": 5,
        "seconds": 1,
        "confirmed": False,
        "boxes": [{"label": "square", "xyxy": [0, 50, 20, 70], "score": 0.75}],
    }
    assert len(list(read_frames(Path("job/output/clip.mp4")))) == 14
