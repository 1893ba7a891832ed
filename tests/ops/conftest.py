import pytest


def pytest_itemcollected(item):
    # Most of these tests feed in NaN on purpose. The warning has tests of its own.
    item.add_marker(pytest.mark.filterwarnings("ignore:.*was already NaN or inf"))
