"""A job's child process that trains nothing. It waits until its first argument's file names an outcome."""

import json
import sys
import time
from pathlib import Path

outcome_path, job_directory = map(Path, sys.argv[1:])
(job_directory / "partial").write_text(json.dumps({"stage": "Training", "completed": 1, "total": 4}))
(job_directory / "partial").replace(job_directory / "progress.json")
while not outcome_path.exists() or not outcome_path.read_text():
    time.sleep(0.01)
outcome = outcome_path.read_text()
outcome_path.unlink()
if outcome == "error":
    (job_directory / "error.txt").write_text("Too few images.")
if outcome != "success":
    sys.exit(3)

request = json.loads((job_directory / "request.json").read_text())
(job_directory / "output" / "model.onnx").write_text(json.dumps(request))
result = {"kind": request["kind"], "files": {"ONNX": "model.onnx"}, "image_count": len(request["images"])}
result |= {"ap50": 0.625, "size_bytes": 4_200_000, "seconds_per_image": 0.0115}
(job_directory / "output" / "result.json").write_text(json.dumps(result))
