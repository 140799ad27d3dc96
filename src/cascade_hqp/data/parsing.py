"""Annotation files as text, JSON, YAML or XML, within limits, with errors that name the line."""

import csv
import json
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import charset_normalizer
import yaml
from cachetools import LRUCache, cached
from defusedxml import DefusedXmlException
from defusedxml import ElementTree as DefusedTree

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.problems import format_truncated_list
from cascade_hqp.data.values import normalize_class_name

logger = logging.getLogger(__name__)


MAX_DATASET_FILE_BYTES = 4 * 2**30  # A JSON file or an image list, which describes a whole split.
MAX_LABEL_FILE_BYTES = 16 * 2**20  # The XML or text file of one image.
MAX_YAML_BYTES = 2**20
PEEK_BYTES = 2**16

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_XML_ENCODING = re.compile(rb"<\?xml[^>]*encoding=.(?!utf)", re.I)


def peek_file(path: Path) -> str:
    """Return the first and last `PEEK_BYTES` of a file, reduced to ASCII, for format detection."""
    if not path.is_file():  # A dangling link.
        return "?"
    with path.open("rb") as stream:
        data = stream.read(PEEK_BYTES)
        if len(data) == PEEK_BYTES:
            stream.seek(max(path.stat().st_size - PEEK_BYTES, PEEK_BYTES))
            data += stream.read()
    return data.replace(b"\0", b"").decode("ascii", errors="ignore")


def read_text(path: Path, limit: int = MAX_DATASET_FILE_BYTES) -> str:
    """Return a file's text, which may be UTF-8, UTF-16 with a byte-order mark, or Windows-1252."""
    with _translate_parser_errors(path):
        return _decode_text(_read_bytes(path, limit), path)


def read_lines(path: Path, limit: int = MAX_DATASET_FILE_BYTES) -> list[tuple[int, str]]:
    """Return the stripped non-blank lines, each with its line number."""
    lines = map(str.strip, read_text(path, limit).splitlines())
    return [(number, line) for number, line in enumerate(lines, start=1) if line]


def read_image_list(path: Path, split: str | None) -> list[tuple[int, str]]:
    """Like `read_lines`, without comments. Only a split other than `train` may be empty."""
    lines = [(number, line) for number, line in read_lines(path) if not line.startswith("#")]
    if not lines and split == "train":
        raise InputError(f"{path} is empty. List the training images in it, one a line, or remove it.")
    return lines


def read_json(path: Path, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    with _translate_parser_errors(path):
        return json.loads(read_text(path), object_hook=object_hook)


def read_json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    for number, line in read_lines(path):
        with _translate_parser_errors(path, number):
            value = json.loads(line)
        yield number, value


def read_yaml(path: Path) -> Any:
    """Load YAML with every scalar as a string, which preserves class names such as `no` and `007`."""
    with _translate_parser_errors(path):
        return yaml.load(read_text(path, MAX_YAML_BYTES), yaml.BaseLoader)


def read_xml(path: Path, limit: int = MAX_LABEL_FILE_BYTES) -> ElementTree.Element:
    with _translate_parser_errors(path):
        data = _read_bytes(path, limit)
        # The XML parser supports any single-byte encoding that the document declares.
        document = data if _XML_ENCODING.match(data) else _decode_text(data, path)
        # Entities need a `<!DOCTYPE`. Without one, the C parser is as safe and several times faster.
        return (DefusedTree if b"!" in data else ElementTree).fromstring(document)


@contextmanager
def translate_entry_errors(file: object, entry: object) -> Iterator[None]:
    """Translate the exceptions from a malformed `entry` of `file` into an `InputError` that names both."""
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, csv.Error) as error:
        problem = f"has no {error}" if isinstance(error, KeyError) else f"is wrong: {error}"
        raise InputError(f"{file}: {entry} {problem}. Correct or remove that entry.") from error


def _decode_text(data: bytes, path: Path) -> str:
    # chunk_size=0 disables the statistical ranking, so the first valid encoding wins. Label files have too
    # few words for it: it ranks Windows-1252 above valid UTF-8 for class names such as "猫",
    # and picks the wrong Windows code page for about a third of label files.
    match = charset_normalizer.from_bytes(
        data, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None:
        raise InputError(f"{path}: this is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8.")
    if match.encoding == "cp1252":
        _warn_of_code_page(path, str(match))
    return str(match)


@cached(LRUCache(64), key=lambda path, _text: path.with_stem("*"))  # Once per directory and suffix.
def _warn_of_code_page(path: Path, text: str) -> None:
    non_ascii_words = (word for word in re.findall(r'[^\s,;:"<>\[\]]+', text) if not word.isascii())
    logger.warning(
        "%s is not UTF-8, and does not declare its code page. Read as Windows-1252, it contains %s. If that is "
        "garbled, as Cyrillic, Central European and Asian text will be, save the file as UTF-8.",
        path,
        format_truncated_list(list(dict.fromkeys(non_ascii_words)), limit=5),
    )


def _read_bytes(path: Path, limit: int) -> bytes:
    size = path.stat().st_size
    if size > limit:
        raise InputError(
            f"{path}: {size / 2**20:.0f} MiB is over the limit of {limit // 2**20} MiB for such a file. "
            "Check that it is the right file, or divide the dataset."
        )
    return path.read_bytes()


@contextmanager
def _translate_parser_errors(path: Path, line: int | None = None) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (
        ValueError,
        LookupError,
        TypeError,
        OverflowError,
        RecursionError,
        ElementTree.ParseError,
        yaml.YAMLError,
    ) as error:
        error_line, advice = _describe_parser_error(error)
        line = line or error_line
        raise InputError(f"{path}{f':{line}' if line else ''}: {advice}") from error


def _describe_parser_error(error: Exception) -> tuple[int | None, str]:
    fix = "Correct the file or export it again, as UTF-8."
    match error:
        case UnicodeDecodeError():
            return error.object.count(b"\n", 0, error.start) + 1, "this is not UTF-8 text. Save it as UTF-8."
        case RecursionError():
            return None, "nested too deeply to be an annotation file. Remove it or export it again."
        case DefusedXmlException():
            return None, "XML entities are not allowed. Remove the <!DOCTYPE> declaration."
        case json.JSONDecodeError():
            return error.lineno, f"not valid JSON ({error.msg}, column {error.colno}). {fix}"
        case ElementTree.ParseError():
            return error.position[0], f"not valid XML ({error}). {fix}"
        case yaml.MarkedYAMLError() if error.problem_mark:
            return error.problem_mark.line + 1, f"not valid YAML ({error.problem}). {fix}"
    return None, f"cannot be read ({normalize_class_name(error)}). {fix}"
