"""Charges and checks spend limits in the same round trip as the commit.

An account is therefore locked only while the server works, and never while a message travels. That is what lets a limit
that all runs share stay exact without holding them up. The server does the check, and refuses the commit if it fails.

A scope is locked exclusively if it has an account or is checked, and shared otherwise. So an account is never opened,
by summing the ledger, while a charge that the sum would miss is on its way.
"""

from collections.abc import Sequence

import psycopg

from backstay.journal import ledger
from backstay.journal.ledger import Balance, Cap
from backstay.journal.postgres.session import LeftForCommit, PostgresConnection

_REFUSED = "BS001"
REFUSE = f"""CREATE OR REPLACE FUNCTION refuse(number BIGINT, spent NUMERIC, held NUMERIC) RETURNS void LANGUAGE plpgsql
             AS $$ BEGIN
                 RAISE 'A spend limit is reached' USING ERRCODE = '{_REFUSED}',
                 DETAIL = concat_ws(' ', number, spent, held);
             END $$"""
_LOCK = """SELECT CASE WHEN name = ANY(?::text[]) OR EXISTS (SELECT FROM accounts WHERE scope = name AND until > ?)
           THEN pg_advisory_xact_lock(?, hashtext(name)) ELSE pg_advisory_xact_lock_shared(?, hashtext(name)) END
           FROM unnest(?::text[]) AS name ORDER BY hashtext(name)"""


def settle(db: PostgresConnection, writes: Sequence[LeftForCommit], lock_space: int) -> list[Cap]:
    """Queue the charges and the checks of these writes. Return the caps, in the order that `refusal` counts them."""
    charges = [charge for write in writes for charge in write.charges]
    caps = list({check.cap: None for write in writes for check in write.checks})
    checked = [ledger.name_of(cap.scope) for cap in caps]
    if names := {*checked, *(scope for charge in charges for scope in charge.scopes)}:
        earliest = min((charge.slot for charge in charges), default=0)
        db.queue(_LOCK, (checked, earliest, lock_space, lock_space, list(names)))
    for charge in charges:
        ledger.charge_accounts(db, charge)
    for number, cap in enumerate(caps):
        ledger.open_account(db, cap)
        balance, values = ledger.balance_query(cap)
        check = f"SELECT refuse(?, spent, held) FROM ({balance}) AS balance WHERE spent + held > ?::numeric"
        db.queue(check, (number, *values, cap.ceiling))
    return caps


def refusal(error: psycopg.Error, caps: Sequence[Cap]) -> tuple[Cap, Balance] | None:
    """Return the cap that refused a commit and its balance with that commit, or None for any other error."""
    if error.sqlstate != _REFUSED:
        return None
    number, spent, held = map(int, (error.diag.message_detail or "").split())
    return caps[number], Balance(spent, held)
