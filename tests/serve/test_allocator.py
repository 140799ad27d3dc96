import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

import cascade_hqp

SCRIPT = """
import ctypes, threading
from cascade_hqp.serve.allocator import limit_malloc_arenas

def allocate_buffer():
    bytearray(10_000)
    barrier.wait()

limit_malloc_arenas()
barrier = threading.Barrier(4)
threads = [threading.Thread(target=allocate_buffer) for _ in range(4)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
ctypes.CDLL(None).malloc_stats()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Requires glibc.")
@pytest.mark.parametrize(("variables", "expected_count"), [({}, 1), ({"MALLOC_ARENA_MAX": "3"}, 3)])
def test_threads_share_one_arena_unless_the_environment_overrides_it(variables, expected_count):
    environment = {name: value for name, value in os.environ.items() if name != "MALLOC_ARENA_MAX"}
    environment |= {"PYTHONPATH": str(Path(cascade_hqp.__file__).parents[1]), **variables}

    process = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, check=True)

    assert process.stderr.count(b"Arena ") == expected_count
