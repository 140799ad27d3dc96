import atexit
import gc
import os
import tempfile

from hypothesis import HealthCheck, settings

_SLOW_PATH_PREFIXES = ("tests/export/", "tests/scripts/", "tests/teach/", "tests/test_", "tests/training/")

# Set before any Hugging Face import: tests touch neither the network nor the user's caches.
_home = tempfile.TemporaryDirectory(prefix="cascade-hqp-tests-")
os.environ.update(HF_HOME=_home.name, HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", ACCELERATE_USE_CPU="true")
os.environ["HF_HUB_ETAG_TIMEOUT"] = "10"  # The default, which suits the mock Hub whatever the user has set.

# At the default threshold, garbage collection takes a seventh of the CPU time.
gc.set_threshold(100_000)

# `deadline` and `too_slow` measure wall time, so they would fail on a busy machine.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=20,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_configure(config):
    # The fixtures import PyTorch. The xdist controller runs no test, and would delay its workers by that import.
    if not config.getoption("numprocesses"):
        config.pluginmanager.import_plugin("tests.support.fixtures")


def pytest_collection_modifyitems(items):
    """Run the slow files first, so that the workers end at about the same time."""
    items.sort(key=lambda item: not item.nodeid.startswith(_SLOW_PATH_PREFIXES))


def pytest_collection_finish():
    """Exclude the imported modules' objects from later garbage collections."""
    gc.freeze()
    atexit.register(gc.unfreeze)  # Otherwise Triton reports its objects as leaked.
