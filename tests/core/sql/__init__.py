"""Tests of SQL expressions."""
