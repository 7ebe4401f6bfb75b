"""What a run may do and spend. These are the loop's `Gate`, `Meter` and `Guardrails`.

    gate.py    checks each call against the policy (`policy.py`, `rules.py`), approvals (`consent.py`) and `grants.py`
    meter.py   keeps a run within its budgets, using the upper bounds of `estimate.py`
    hooks.py   runs an agent's hooks

It imports `loop`, `journal` and `core`.
"""
