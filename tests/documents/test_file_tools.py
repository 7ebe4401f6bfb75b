"""Office files and notebooks in a sandbox."""

import pytest

from backstay import Runtime, mention_files
from backstay.sandbox import Sandbox, SandboxError, local
from backstay.sandbox.tools import edit_file, read_file, write_file
from tests.documents.samples import PLOT, notebook, word, workbook
from tests.engine.stage import scripted
from tests.sandbox.conftest import context

PLOTTED = {"output_type": "display_data", "data": {"image/png": PLOT, "text/plain": "draw(sales)"}}


async def test_a_document_is_read_in_windows_with_its_paragraphs_whole(tmp_path):
    (tmp_path / "a.docx").write_bytes(word("word " * 1000 + "end"))
    shown = await read_file(context(), local(tmp_path), "a.docx", 3, 1)
    assert shown.startswith("     3\tword ") and " end\n[Lines 3-3 of " in shown and "converted to text" in shown
    (tmp_path / "a.docx").write_bytes(word()[:5000])
    with pytest.raises(SandboxError, match=r"unreadable_document: 'a\.docx' is damaged"):
        await read_file(context(), local(tmp_path), "a.docx")


def test_a_workbook_can_be_mentioned_and_uploaded(tmp_path):
    (tmp_path / "root").mkdir()
    (tmp_path / "root/a.xlsx").write_bytes(data := workbook({"A1": "007"}))
    agent = scripted("Seen", mentions=[mention_files])
    with Runtime(tmp_path / "s.db", resources={Sandbox: lambda run: local(tmp_path / "root")}) as rt:
        id, _ = rt.uploads.add("b.xlsx", data)
        rt.run(agent, "See @a.xlsx", attachments=rt.uploads.get([id]))
    assert ["| 1 | 007 |" in part.text for part in agent.model.requests[0].messages[0].parts] == [False, True, True]


async def test_text_is_never_written_into_an_office_file(tmp_path):
    box, ctx, data = local(tmp_path), context(), word()
    for name in ("a.docx", "renamed"):
        (tmp_path / name).write_bytes(data)
        await read_file(ctx, box, name)
        for change in (write_file(ctx, box, name, "# Offer"), edit_file(ctx, box, name, "word/", "x/", True)):
            with pytest.raises(SandboxError, match="is an Office file"):
                await change
        assert (tmp_path / name).read_bytes() == data
    with pytest.raises(SandboxError, match="is an Office file"):
        await write_file(ctx, box, "new.XLSX", "a,b")


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
async def test_a_notebook_is_edited_as_it_is_shown_and_stays_valid(tmp_path, newline):
    box, ctx, file = local(tmp_path), context(), tmp_path / "a.ipynb"
    file.write_bytes(notebook(PLOTTED).replace(b"\n", newline))
    shown = await read_file(ctx, box, "a.ipynb")
    assert PLOT[:40] not in shown
    with pytest.raises(SandboxError, match="not a notebook's JSON"):
        await write_file(ctx, box, "a.ipynb", shown)
    with pytest.raises(SandboxError, match="past the start or the end of a cell"):
        await edit_file(ctx, box, "a.ipynb", "\nprint", "print")
    with pytest.raises(SandboxError, match="string_not_found") as missed:
        await edit_file(ctx, box, "a.ipynb", '"cell_type"', "")
    assert PLOT[:600] not in str(missed.value)
    await edit_file(ctx, box, "a.ipynb", '"é")\ndraw(sales)', '"a\\b")\n\nshow("x")')
    assert file.read_bytes() == notebook(PLOTTED, source='print("a\\b")\n\nshow("x")').replace(b"\n", newline)
    await write_file(ctx, box, "a.ipynb", notebook().decode())
