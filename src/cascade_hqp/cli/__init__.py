"""The `cascade-hqp` command: parse, call, print.

Commands import their dependencies when they run, so that `--help` is fast.
"""

import gc
import logging
import os
import sys

import typer
from safetensors import SafetensorError

from cascade_hqp.cli import (
    cache,
    convert,
    demo,
    detect,
    evaluate,
    export,
    inspect,
    label,
    propose,
    publish,
    serve,
    synthesize,
    teach,
    train,
)
from cascade_hqp.cli.terminal import escape_control_characters, prepare_streams, print_message
from cascade_hqp.core.errors import InputError

_SIGINT_EXIT_CODE = 130  # 128 + SIGINT, as shells report it.
_FIRST_COLLECTION_THRESHOLD, _COLLECTION_THRESHOLD = 1_500_000, 100_000

app = typer.Typer(
    help="Object detectors from few labels or none.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in (
    demo.demo,
    teach.teach,
    train.train,
    evaluate.evaluate,
    detect.detect,
    synthesize.synthesize,
    label.label,
    inspect.inspect,
    convert.convert,
    propose.propose,
    cache.cache,
    export.export,
    serve.serve,
    publish.publish,
):
    app.command()(_command)


class _TerminalLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        for line in record.getMessage().split("\n"):
            print_message(line, stderr=True)


def main() -> None:
    """Run a command, and report user errors without a traceback."""
    _defer_garbage_collection()
    prepare_streams()
    logger = logging.getLogger("cascade_hqp")
    logger.addHandler(_TerminalLogHandler())
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    logger.propagate = False
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # The loaders check for missing weights.
    try:
        app(prog_name="cascade-hqp")
    except (Exception, SystemExit) as error:
        if _is_caused_by_interrupt(error):
            print_message("Interrupted.", stderr=True)
            sys.exit(_SIGINT_EXIT_CODE)
        message = _format_user_error(error)
        if message is None:
            raise
        sys.exit("Error: " + escape_control_characters(message, keep="\n"))


def _defer_garbage_collection() -> None:
    """Skip the collections during the imports of PyTorch, which take a quarter of a short command's time."""
    gc.set_threshold(_FIRST_COLLECTION_THRESHOLD)
    gc.callbacks.append(lambda *_: gc.set_threshold(_COLLECTION_THRESHOLD))


def _is_caused_by_interrupt(error: BaseException | None) -> bool:
    """Search `error.__context__`, since an import or a cleanup handler may wrap a `KeyboardInterrupt`."""
    return error is not None and (
        isinstance(error, KeyboardInterrupt) or _is_caused_by_interrupt(error.__context__)
    )


def _is_gpu_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, getattr(sys.modules.get("torch"), "OutOfMemoryError", ())):
        return True
    # MPS raises a plain `RuntimeError`, with the second text for a single allocation that is too large.
    mps_messages = ("MPS backend out of memory", "Invalid buffer size")
    return isinstance(error, RuntimeError) and str(error).startswith(mps_messages)


def _format_user_error(error: BaseException) -> str | None:
    """Return the message for an error that the user can fix, or None if `error` is a bug."""
    if _is_gpu_out_of_memory(error):
        return "the GPU is out of memory. Lower --batch-size, free the GPU or use --device cpu."
    if isinstance(error, MemoryError):
        return "out of memory. Close other programs, or lower --batch-size."
    return str(error) if isinstance(error, InputError | OSError | SafetensorError) else None
