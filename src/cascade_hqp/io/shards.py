"""Reading and writing Parquet shards with embedded images, in bounded memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from cascade_hqp.core.errors import InputError

# Most readers hold a whole row group in memory, and Arrow cannot address 2 GB of images in one.
ROW_GROUP_BYTES = 32 * 2**20
ROW_GROUP_SIZE = 50


def open_shard_writer(path: Path, schema: pa.Schema) -> pq.ParquetWriter:
    # A dictionary and statistics would each hold further copies of the images.
    return pq.ParquetWriter(path, schema, use_dictionary=False, write_statistics=False)


def read_schema(shard: Path) -> pa.Schema:
    with _translate_parquet_errors(shard):
        return pq.read_schema(shard)


def read_batches(shard: Path) -> Iterator[pa.RecordBatch]:
    """Yield the rows about `ROW_GROUP_BYTES` at a time, however large the file's own row groups are."""
    with _translate_parquet_errors(shard), pq.ParquetFile(shard, pre_buffer=False, buffer_size=2**20) as file:
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            fitting = group.num_rows * ROW_GROUP_BYTES // max(group.total_byte_size, 1)
            yield from file.iter_batches(min(max(fitting, 1), ROW_GROUP_SIZE), row_groups=[index])


@contextmanager
def _translate_parquet_errors(shard: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{shard}: not a whole Parquet file ({error}). Fetch or write it again.") from error
