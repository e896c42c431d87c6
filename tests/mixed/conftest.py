import pytest

pytest.register_assert_rewrite("tests.mixed.checks", "tests.mixed.exported")


def pytest_addoption(parser):
    """pytest knows these flags only if tests/mixed is named on its command line."""
    parser.addoption("--draws", type=int, help="run this many draws in place of CI's")
    parser.addoption("--first-draw", type=int, default=0, help="the number of the first of those")
