"""New Python processes, forked from a server that has imported PyTorch and Transformers but not this package."""

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

from torch.distributed import TCPStore

_TIMEOUT_SECONDS = 600

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["transformers.pipelines", "transformers.modeling_utils", "transformers.image_processing_backends"]
)


def _execute_script(script, arguments, environment, output_path):
    with output_path.open("w") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    os.environ.update(environment)
    sys.argv[1:] = map(str, arguments)
    exec(script, {"__name__": "__main__"})


def run_script(script, *arguments, environments=({},)):
    """Run `script` in a process for each of `environments`, concurrently, and return each stdout and stderr."""
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, str(index)) for index in range(len(environments))]
        processes = [
            _context.Process(target=_execute_script, args=(script, arguments, environment, path))
            for environment, path in zip(environments, paths, strict=True)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join(_TIMEOUT_SECONDS)
            process.kill()
        outputs = [path.read_text() for path in paths]
    assert all(process.exitcode == 0 for process in processes), "\n".join(outputs)
    return outputs


def run_distributed_script(script, *arguments, process_count):
    """Run `script` as `torchrun` does, which hosts the ranks' store on a free port."""
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared_variables = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "WORLD_SIZE": str(process_count),
        "LOCAL_WORLD_SIZE": str(process_count),
    }
    ranks = map(str, range(process_count))
    environments = [shared_variables | {"RANK": rank, "LOCAL_RANK": rank} for rank in ranks]
    return run_script(script, *arguments, environments=environments)
