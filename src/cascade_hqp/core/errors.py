"""Exceptions for invalid user input, and context managers that raise them."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from safetensors import SafetensorError

from cascade_hqp.core.model_errors import explain_load_failure

# For each extra, the package that a marker in pyproject.toml excludes, and the last Python that has a build.
_PYTHON_LIMITS = {"onnx": ("onnxruntime", (3, 14))}


class InputError(ValueError):
    """A file, setting or model name is wrong. The message says where, what and how to fix it."""


class MissingExtraError(InputError):
    """An optional package is not installed."""


@contextmanager
def require_extra(extra: str, purpose: str) -> Iterator[None]:
    """Translate an `ImportError` into a `MissingExtraError` with the command that installs `extra`."""
    _check_python_version(extra, purpose)
    try:
        yield
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs the '{extra}' extra ({error}). "
            f'In a clone of cascade-hqp, run: pip install ".[{extra}]"'
        ) from error


def _check_python_version(extra: str, purpose: str) -> None:
    """Raise if installing `extra` on this Python version would leave out a package that it needs."""
    if extra not in _PYTHON_LIMITS:
        return
    package, (major, minor) = _PYTHON_LIMITS[extra]
    if sys.version_info[:2] > (major, minor) and find_spec(package) is None:
        raise MissingExtraError(
            f"{purpose} needs {package}, which has no build for Python {sys.version_info[0]}.{sys.version_info[1]}. "
            f'With Python {major}.{minor}, in a clone of cascade-hqp, run: pip install ".[{extra}]"'
        )


@contextmanager
def translate_model_errors(name: object) -> Iterator[None]:
    """Translate the exceptions of `from_pretrained(name)` into an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        cause = explain_load_failure(str(name), error)
        raise InputError(f"Cannot load the model '{name}': {cause}") from error
