"""How documents are sent. The shapes are those of the providers' SDKs; no recording holds a PDF."""

import json

import pytest

from backstay.core.endpoint import Request
from backstay.core.messages import AssistantMessage, Call, Document, Image, Text, ToolResult, UserMessage
from tests.models.server import says
from tests.models.test_requests import HI, PICTURE, body

PDF = Document("report", "Total 5", b"%PDF-1", 1)
URL = "data:application/pdf;base64,JVBERi0x"
FILE = {"filename": "report.pdf", "file_data": URL}
NATIVE = {
    "anthropic": {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": URL[-8:]}},
    "openai": {"type": "input_file", **FILE},
    "openai-chat": {"type": "file", "file": FILE},
    "openrouter": {"type": "file", "file": FILE},
    "mistral": {"type": "document_url", "document_url": URL},
    "google": {"inlineData": {"mimeType": "application/pdf", "data": URL[-8:]}},
}


def places(part):
    yield [UserMessage((Text("Read"), part))]
    for outcome in ("ok", "failed"):
        turn = AssistantMessage((Call("look", "{}", "c00000001"),))
        yield [HI, turn, ToolResult((part,), "c00000001", "look", outcome)]


@pytest.mark.parametrize("tools", ["native", "text"])
@pytest.mark.parametrize("provider", NATIVE)
def test_a_pdf_goes_natively_from_a_user_or_a_tool(provider, tools):
    for messages in places(PDF):
        sent = json.dumps(body(f"{provider}:m", messages, tools=tools))
        assert sent.count(json.dumps(NATIVE[provider])) == 1
        assert r"\"report\"" in sent and "Total 5" not in sent


@pytest.mark.parametrize("provider", [*NATIVE, "groq"])
def test_text_is_quoted_and_an_image_keeps_its_name(provider):
    document = Document("a.txt", "words")
    for messages in places(document):
        assert json.dumps(document.quoted())[1:-1] in json.dumps(body(f"{provider}:m", messages))
    assert "logo.png" in json.dumps(body(f"{provider}:m", [UserMessage((Image(PICTURE.data, name="logo.png"),))]))


@pytest.mark.parametrize("name", ["groq:m", "deepseek:m", "ollama:m"])
async def test_a_provider_without_pdfs_gets_their_text(rig, name):
    attached, returned, _ = places(PDF)
    for messages in (attached, [*attached, HI], returned):
        await rig.ask(says("openai-chat"), name=name, request=Request("", messages))
        assert "Total 5" in json.dumps(rig.sent) and URL not in json.dumps(rig.sent)
