import pytest

from backstay import tool
from tests.postgres import postgres_server, postgres_store, store  # noqa: F401


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    @tool
    def pay() -> str:
        """Pay the invoice."""
        paid.append("pay")
        return "Paid."

    return pay


@pytest.fixture
def refund(paid):
    @tool(approval=True)
    def refund() -> str:
        """Refund the order."""
        paid.append("refund")
        return "Refunded."

    return refund
