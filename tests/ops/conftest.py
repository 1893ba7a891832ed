import pytest

from tests.ops import support
from tests.selection import BEST_ISA, backend_of


def pytest_itemcollected(item):
    # Most of these tests feed in NaN on purpose. The warning has tests of its own.
    item.add_marker(pytest.mark.filterwarnings("ignore:.*was already NaN or inf"))


@pytest.fixture(autouse=True)
def higher_orders_once(request, is_short, monkeypatch):
    is_checked = not is_short or backend_of(request.node) in (None, BEST_ISA)
    monkeypatch.setattr(support, "checks_higher_orders", is_checked)
