"""Schemathesis makes requests from the OpenAPI document, valid and not, against a real server."""

import os
import subprocess
import sys

import pytest

from backstay import AsyncRuntime
from backstay.server import create_app
from tests.server import desk
from tests.server.conftest import client_of, furnish


@pytest.mark.long
@pytest.mark.timeout(1800)
async def test_no_request_gets_a_server_error_and_every_answer_fits_its_schema(served, store, tmp_path):
    async with AsyncRuntime(store, **desk.settings(tmp_path / "work")) as rt:
        things = await furnish(rt, client_of(create_app(rt), served.token))
    # Real ids take requests past the look-up. What would remove them for the later requests gets made-up ones.
    real = ", ".join(f'"path.{name}" = "{id}"' for name, id in things.items())
    (tmp_path / "schemathesis.toml").write_text(
        f'[[operations]]\nexclude-method = "DELETE"\nparameters = {{ {real}, "query.wait" = 0 }}\n'
    )
    options = {
        "--checks": "not_a_server_error,response_schema_conformance,content_type_conformance",
        "--phases": os.environ.get("BACKSTAY_TEST_FUZZ_PHASES", "fuzzing"),
        "--max-examples": os.environ.get("BACKSTAY_TEST_FUZZ", "3"),
        "--seed": "0",
        "--header": f"Authorization: Bearer {served.token}",
        "--request-timeout": "120",
        "--suppress-health-check": "all",
        "--max-redirects": "0",
    }
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{served.url}/v1/openapi.json"]
    command += [each for pair in options.items() for each in pair]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0 and "generated" in done.stdout, done.stderr + served.log
    assert "A request failed" not in served.log
