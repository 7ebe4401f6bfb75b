"""The form for an MCP server's question."""

from playwright.sync_api import expect

from tests.integrations.mcp_peers import reference
from tests.server.web.conftest import press, signed_in, watched

APP = """
from backstay import Agent
from backstay.integrations.mcp import McpServer
from backstay.testing import ScriptedModel, call

model = ScriptedModel([call("s__trigger-elicitation-request"), lambda request: request.messages[-1].text])
agent = Agent("asker", model=model, tools=[McpServer("s", command={command!r})])
"""


def test_a_servers_question_is_a_form_that_is_checked(browser, tmp_path):
    (tmp_path / "asking.py").write_text(APP.format(command=reference("everything")))
    with (
        signed_in(browser, tmp_path, "serve", "--app", "asking:agent") as server,
        watched(server.tab, server.url) as page,
    ):
        page.expected += ["400", "422"]
        page.visit("chat")
        page.get_by_label("Message", exact=True).fill("Ask me")
        page.keyboard.press("Enter")
        page.get_by_label("String", exact=True).fill("Ann Lee")
        page.get_by_label("Integer", exact=True).fill("101")
        page.get_by_label("Titled Single Select Enum", exact=True).select_option(label="Wonder Woman")
        press(page, "Answer")
        expect(page.locator(".approval").get_by_role("alert")).to_contain_text("greater than the maximum")
        page.get_by_label("Integer", exact=True).fill("7")
        press(page, "Answer")
        expect(page.locator(".turn").last).to_contain_text("hero-3")
