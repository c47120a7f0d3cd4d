"""The formats that a topology can name: their codecs, settings, schema files and schema registry access."""
