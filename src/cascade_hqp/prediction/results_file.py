"""The results file of `detect`, which stays parsable after every append, including a failed one."""

import codecs
import csv
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from io import FileIO, StringIO
from typing import Any

from cascade_hqp.io.file_names import escape_file_name

JsonRecord = dict[str, Any]

_CSV_COLUMNS = "file,frame,seconds,width,height,label,category_id,score,xmin,ymin,xmax,ymax"
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


@dataclass(frozen=True)
class ResultsFormat:
    """A file is `header`, then the serialized records joined by `separator`, then `footer`."""

    file_name: str
    serialize: Callable[[JsonRecord], str]
    header: bytes = b""
    separator: bytes = b""
    footer: bytes = b""


def _serialize_csv_rows(record: JsonRecord) -> str:
    """Return one row of `_CSV_COLUMNS` for each detection in a `to_jsonl_record`."""
    buffer = StringIO()
    # Quoting every string also protects it in locales whose spreadsheets split at semicolons.
    writer = csv.writer(buffer, quoting=csv.QUOTE_STRINGS)
    image_cells = [record.get(key) for key in ("frame", "seconds", "width", "height")]
    for detection in record["detections"]:
        class_cells = [_escape_formula(detection["label"]), detection["category_id"], detection["score"]]
        writer.writerow([_escape_formula(record["file"]), *image_cells, *class_cells, *detection["box_xyxy"]])
    return buffer.getvalue()


def _escape_formula(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `text`."""
    return f"'{text}" if text.lstrip().startswith(_FORMULA_PREFIXES) else text


JSON_LINES = ResultsFormat("detections.jsonl", lambda record: f"{json.dumps(record)}\n")
COCO_RESULTS = ResultsFormat(
    "detections.json", lambda record: f"\n{json.dumps(record)}", b"[", b",", b"\n]\n"
)
# Excel reads UTF-8 only after a byte-order mark.
CSV_TABLE = ResultsFormat(
    "detections.csv", _serialize_csv_rows, codecs.BOM_UTF8 + f"{_CSV_COLUMNS}\r\n".encode()
)
RESULTS_FORMATS = {"jsonl": JSON_LINES, "coco": COCO_RESULTS, "csv": CSV_TABLE}


class ResultsFile:
    """Appends to an unbuffered `stream` that holds a whole file, discarding any records after `end_offset`.

    Attributes:
        end_offset: The byte offset after the last record, at which the footer starts.
    """

    def __init__(self, stream: FileIO, results_format: ResultsFormat, end_offset: int) -> None:
        self._stream = stream
        self._format = results_format
        self.end_offset = end_offset
        self._write_tail(b"")

    def append(self, records: Sequence[JsonRecord]) -> None:
        """Write all of `records`, or restore the previous contents and raise."""
        chunks = [escape_file_name(self._format.serialize(record)).encode() for record in records]
        data = self._format.separator.join(chunks)
        if data and self.end_offset > len(self._format.header):
            data = self._format.separator + data
        try:
            self._write_tail(data)
        except BaseException:
            # The footer returns to bytes that are already allocated, even on a full disk.
            self._write_tail(b"")
            raise
        self.end_offset += len(data)

    def _write_tail(self, data: bytes) -> None:
        self._stream.seek(self.end_offset)
        pending = memoryview(data + self._format.footer)
        while pending:
            pending = pending[self._stream.write(pending) :]
        self._stream.truncate()
