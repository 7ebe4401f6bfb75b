from pathlib import Path


def statuses(done):
    return {each["check"]: each["status"] for each in reversed(done.json)}


def test_doctor_uses_each_part_and_prints_no_key(cli, model, wall, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "hunter2")
    cli("run", "--app", "shop:rt", "hi")
    done = cli("doctor", "--json", *model.options)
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
