"""Writes the Parquet files beside it with pyarrow. spec/data/parquet_spec.lua has the same rows."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

HERE = Path(__file__).parent


def row(i):
    if i % 50 == 7:
        return None
    return "long " * 30000 if i == 100 else f"Café {i % 40} " + "日本" * (i % 5)


def write(name, kind, **options):
    text = pa.array([row(i) for i in range(300)], kind)
    columns = {"id": pa.array([i % 3 for i in range(300)]), "meta": [{"tags": ["a"]}] * 300, "text": text}
    pq.write_table(pa.table(columns), HERE / f"{name}.parquet", **options)


write("snappy", pa.string(), row_group_size=128)
write("zstd_large", pa.large_string(), compression="zstd", use_dictionary=False, data_page_version="2.0")
write("gzip_categories", pa.dictionary(pa.int32(), pa.string()), compression="gzip", version="1.0")
write("binary", pa.binary(), compression="zstd")
# As the datasets library writes for the hub.
write("hub", pa.string(), row_group_size=100, write_page_index=True, use_content_defined_chunking=True)
