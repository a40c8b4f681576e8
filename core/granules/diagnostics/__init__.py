"""Turning a job's counters into totals, tables, advice and timelines."""
