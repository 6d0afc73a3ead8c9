"""The options of bench_stages.py."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--rows", type=int, default=100_000, help="the rows of each generated workload")
