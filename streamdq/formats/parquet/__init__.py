"""Parquet's footer and types. Polars decodes only the pages."""
