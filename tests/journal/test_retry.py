import pytest

from backstay.core.errors import StoreError, StoreTooNew
from backstay.journal import retry


def failing_with(*errors):
    remaining = list(errors)

    async def attempt():
        if remaining:
            raise remaining.pop(0)
        return "stored"

    return attempt


async def test_work_is_retried_until_the_store_is_back_and_each_error_is_reported(monkeypatch):
    monkeypatch.setattr(retry, "RETRY_SECONDS", 0)
    errors, seen = [StoreError("down"), StoreError("still down")], []
    assert await retry.retry_on_store_error(failing_with(*errors), on_error=seen.append) == "stored"
    assert seen == errors


async def test_other_errors_are_not_retried():
    with pytest.raises(ValueError, match="a bug"):
        await retry.retry_on_store_error(failing_with(ValueError("a bug")))


async def test_the_error_callback_can_give_up():
    def give_up(error):
        raise error

    with pytest.raises(StoreTooNew):
        await retry.retry_on_store_error(failing_with(StoreTooNew("upgrade")), on_error=give_up)
