from pathlib import Path

import pytest


def statuses(done):
    return {each["check"]: each["status"] for each in reversed(done.json)}


def test_doctor_uses_each_part_and_prints_no_key(cli, model, wall, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "hunter2")
    cli("run", "--app", "shop:rt", "hi")
    monkeypatch.setenv("BACKSTAY_MODEL", "openai-chat:test")
    done = cli("doctor", "--json")
    assert done.code == 0 and set(statuses(done).values()) == {"ok"} and len(statuses(done)) == 5
    assert "1 run" in done.out and "OPENAI_API_KEY" in done.out and "hunter2" not in done.out + done.err
    assert model.keys[-1] == "Bearer hunter2"


def test_doctor_reports_every_fault(cli, model):
    cli("run", "--app", "shop:rt", "hi " * 3000, "--store", "s.db")
    data = Path("s.db").read_bytes()
    Path("s.db").write_bytes(data[:-8192] + b"\xff" * 8192)
    model.script = [401]
    done = cli("doctor", "--json", "--app", "shop:rt", "--store", "s.db")
    assert (done.code, statuses(done)["store"], statuses(done)["model"]) == (1, "failed", "failed")


def test_doctor_says_how_to_choose_a_model_and_makes_no_store(cli):
    done = cli("doctor", "--store", "new.db")
    assert done.code == 1 and "BACKSTAY_MODEL" in done.out and not Path("new.db").exists()


def capable(body):
    asked = str(body["messages"])
    if "4817" in asked:
        return "It is 4817."
    if "locker" in asked:
        return {"name": "locker_code", "arguments": '{"locker": 12}'}
    if "parcel" in asked:
        return {"name": "submit_answer", "arguments": '{"city": "Oslo", "kilos": 7}'}
    if "data:image/png" in asked:
        return "Yellow."
    return "<think>Count them.</think>7" if body.get("reasoning_effort") else "OK"


@pytest.mark.parametrize(
    ("line", "code", "found"),
    [
        (capable, 0, ["ok", "ok", "ok", "ok"]),
        ("Hello.", 1, ["warning", "failed", "warning", "warning"]),
        (401, 1, [None, None, None, None]),
    ],
)
def test_doctor_tries_what_a_named_model_can_do(cli, model, wall, line, code, found):
    model.script = [line]
    done = cli("doctor", "--json", *model.options)
    assert (done.code, [statuses(done).get(each) for each in ("tools", "output", "image", "reasoning")]) == (
        code,
        found,
    )
