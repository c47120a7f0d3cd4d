"""Reads files and ranges of topics as batches, for every command that takes a SOURCE."""

from streamdq.sources.base import ProgressCallback, Source, SourceOptions
from streamdq.sources.factory import open_source

__all__ = ["ProgressCallback", "Source", "SourceOptions", "open_source"]
