import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import typer

import cascade_hqp
from cascade_hqp import cli
from cascade_hqp.core.errors import require_extra
from tests.support.files import format_coco_json, write_file, write_image
from tests.support.mock_hub import serve_mock_hub

COMMAND_RUNNER_SCRIPT = """
import json, sys
from cascade_hqp.cli import main

for arguments in json.loads(sys.argv[1]):
    sys.argv[1:] = arguments
    try:
        main()
    except SystemExit as exit_info:
        print("exit", exit_info.code)

from tqdm.auto import tqdm
list(tqdm(range(3), "Writing model shards"))
print("loaded", sorted({"torch", "transformers"} & set(sys.modules)))
"""


def test_data_commands_do_not_import_pytorch_and_print_to_a_cp1252_stream(tmp_path):
    write_image(tmp_path / "coco" / "a.jpg")
    write_file(
        tmp_path / "coco" / "labels.json", format_coco_json({"a.jpg": [(1, (1, 2, 30, 20))]}, {1: "猫"})
    )
    commands = [
        ["convert", "coco", "--out", "shards"],
        ["convert", "shards", "--out", "copy"],
        ["inspect", "coco", "--out", "coco.html"],
        ["inspect", "shards"],
        ["publish", "shards", "me/cats"],
        ["cache"],
        ["publish", "coco", "me/cats"],
    ]
    with serve_mock_hub() as hub:
        source = str(Path(cascade_hqp.__file__).parents[1])
        environment = os.environ | hub.environment | {"PYTHONIOENCODING": "cp1252", "PYTHONPATH": source}
        command = [sys.executable, "-c", COMMAND_RUNNER_SCRIPT, json.dumps(commands)]
        process = subprocess.run(command, env=environment, capture_output=True, check=True)

    output = process.stdout.decode("cp1252")
    assert output.count("exit 0") == 6, output
    assert "exit Error: coco is neither" in output
    assert "\\u732b" in output
    assert "loaded []" in output
    assert b"%|" not in process.stderr


@pytest.fixture
def run_main(monkeypatch):
    """Yield a function that runs `main` with one command and returns its exit code. Restores global state."""
    logger = logging.getLogger("cascade_hqp")
    for name, value in {"handlers": [], "propagate": True}.items():
        monkeypatch.setattr(logger, name, value)
    monkeypatch.setattr(cli, "prepare_streams", lambda: None)
    monkeypatch.setattr("cascade_hqp.cli._defer_garbage_collection", lambda: None)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(sys, "argv", ["cascade-hqp"])

    def run_command(command):
        monkeypatch.setattr(cli, "app", typer.Typer(pretty_exceptions_enable=False))
        cli.app.command()(command)
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return exit_info.value.code

    yield run_command
    logger.setLevel(logging.NOTSET)


def raise_interrupt():
    raise KeyboardInterrupt


def raise_interrupt_during_import():
    with require_extra("onnx", "Exporting"):
        try:
            raise_interrupt()
        except KeyboardInterrupt as error:
            raise ImportError("initialization failed") from error


@pytest.mark.parametrize("command", [raise_interrupt, raise_interrupt_during_import])
def test_sigint_exits_with_one_line(run_main, command, capsys):
    assert (run_main(command), capsys.readouterr().err) == (130, "Interrupted.\n")


def test_user_errors_become_messages_and_other_errors_propagate(run_main):
    def import_missing_extra():
        with require_extra("onnx", "Exporting"):
            import not_installed  # noqa: F401

    def raise_gpu_out_of_memory():
        raise torch.OutOfMemoryError

    def raise_mps_out_of_memory():
        raise RuntimeError("MPS backend out of memory (MPS allocated")

    def raise_runtime_error():
        raise RuntimeError("shape mismatch")

    assert run_main(import_missing_extra).endswith('pip install ".[onnx]"')
    assert "Lower --batch-size" in run_main(raise_gpu_out_of_memory)
    assert "Lower --batch-size" in run_main(raise_mps_out_of_memory)
    with pytest.raises(RuntimeError, match="shape mismatch"):
        run_main(raise_runtime_error)
