"""Ownership leases, by which one process at a time works on a thread, a notice or a record.

A lease is the `Store.owner` of its holder, stored with the thing that it covers. None or "" means that nobody holds it.
It needs no renewal: it lasts until its holder clears it or is no longer alive. To take a lease, check `is_free` and
store your own id in the same write.

Call `is_held` and `is_free` from the work of a `Store.read` or a `Store.write`.
"""

from backstay.journal.store import Store


def is_ours(store: Store, owner: str | None) -> bool:
    """Return whether this opening of the store holds the lease."""
    return owner == store.owner


def is_held(store: Store, owner: str | None) -> bool:
    """Return whether a live process holds the lease. That may be this one."""
    if not owner:
        return False
    return store.is_alive(owner)


def is_free(store: Store, owner: str | None) -> bool:
    """Return whether this opening may take the lease, because it has no owner, is ours, or its owner is gone."""
    return is_ours(store, owner) or not is_held(store, owner)
