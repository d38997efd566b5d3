"""Exact evaluation, intervals, tables, charts and plans."""
