"""Jobs in a child process, over HTTP."""

import json
import subprocess
import sys
from pathlib import Path

from cascade_hqp.teach import jobs
from tests.support.teaching import ColorModels, create_box, run_teach_server, wait_until


def confirm_image(client, name):
    image_id = client.get_image_ids()[name]
    client.post(f"images/{image_id}/edits", put=[create_box("a", (10, 10, 50, 40))], confirmed=True)


def finish_job(client, outcome_path, outcome):
    outcome_path.write_text(outcome)
    wait_until(lambda: not client.get("status")["job"])
    return client.get("status")


def test_trains_on_a_snapshot_and_keeps_each_result(image_directory, job_outcome_path):
    with run_teach_server(image_directory, models=ColorModels(phrases=["red"])) as client:
        assert b"nothing to train on" in client.call_api("POST", "jobs/training", {"preset": "nano"})[1]
        confirm_image(client, "0.png")
        client.post("jobs/training", preset="nano")
        expected_job = {"kind": "nano", "stage": "Training", "completed": 1, "total": 4}
        wait_until(lambda: client.get("status")["job"] == expected_job)
        assert client.call_api("POST", "jobs/training", {"preset": "full"})[0] == 409
        confirm_image(client, "1.png")
        finish_job(client, job_outcome_path, "success")
        client.post("jobs/training", preset="nano")
        finish_job(client, job_outcome_path, "success")

    with run_teach_server(image_directory) as client:
        exports = client.get("status")["exports"]
        assert [(result["name"], result["image_count"]) for result in exports] == [("nano", 1), ("nano-2", 2)]
        request = json.loads(client.call_api("GET", "exports/nano", file="model.onnx")[1])
        assert sorted(Path(path).name for path in request["unlabeled_paths"]) == ["1.png", "2.png", "3.png"]
        assert client.call_api("GET", "exports/nano", file="../../project.json")[0] == 404


def test_failed_and_cancelled_jobs_leave_no_result(image_directory, job_outcome_path):
    with run_teach_server(image_directory, models=ColorModels(phrases=["red"])) as client:
        confirm_image(client, "0.png")
        for outcome, message in [("error", "Too few images."), ("crash", "exit code 3")]:
            client.post("jobs/training", preset="full")
            assert message in finish_job(client, job_outcome_path, outcome)["job_error"]
        client.post("jobs/training", preset="full")
        client.call_api("DELETE", "jobs")
        status = client.get("status")
        assert (status["job"], status["job_error"], status["exports"]) == (None, None, [])
        client.post("jobs/training", preset="full")
    assert not list(Path("project").rglob("request.json"))
    assert not Path("project", jobs.EXPORTS_DIRECTORY).exists()


def test_child_process_exits_when_its_stdin_closes():
    program = "from cascade_hqp.teach.job_process import _exit_with_parent; _exit_with_parent()"
    process = subprocess.run([sys.executable, "-c", program], input=b"", capture_output=True, check=False)
    assert (process.returncode, process.stderr) == (1, b"")
