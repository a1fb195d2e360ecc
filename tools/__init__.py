"""Benchmarks and examples, run as `python -m tools.NAME`. Their libraries send no usage data."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("NNCF_CI", "1")
