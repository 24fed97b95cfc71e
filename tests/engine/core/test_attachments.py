import base64
import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.documents import paragraph, pdf, word
from tests.support.pictures import square
from tokenpace import Attachment, InputError, Message, Request
from tokenpace.engine.core import attachments
from tokenpace.engine.core.attachments import FileLimits

ROW = f"<w:tbl><w:tr><w:tc>{paragraph('Tea')}</w:tc><w:tc>{paragraph('4')}</w:tc></w:tr></w:tbl>"
TRACKED = "<w:p><w:del><w:r><w:delText>Old</w:delText></w:r></w:del><w:ins><w:r><w:t>New</w:t></w:r></w:ins></w:p>"
FILES = {
    "code": (b"if a:\r\n\tb()\r\n", "if a:\n\tb()\n"),
    "utf-8 with a mark": ("Zoë 雨".encode("utf-8-sig"), "Zoë 雨"),
    "utf-16": ("Zoë 雨".encode("utf-16"), "Zoë 雨"),
    "pdf": (pdf("Café one", "Two"), "Café one\n\nTwo"),
    "pdf that only forbids editing": (pdf("Open", password=""), "Open"),
    "word": (word(paragraph("Prices &amp; more") + ROW + TRACKED), "Prices & more\nTea | 4\nNew"),
}
REFUSED = {
    "scan": (pdf("", ""), "probably a scan"),
    "password": (pdf("Secret", password="x"), "has a password"),
    "cut pdf": (pdf("One")[:200], "cannot be read as a PDF"),
    "cut word": (word(paragraph("One"))[:100], "cannot be read as a Word file"),
    "word that unpacks hugely": (word(" " * 20_000_001), "unpacks to more than"),
    "old word": (b"\xd0\xcf\x11\xe0" + bytes(99), "old Office file"),
    "picture": (square(), "text, code, PDF or Word"),
    "empty": (b" \n", "has no text"),
    "too much text": (b"a" * 1_000_001, "1,000,000 characters"),
    "too many bytes": (b"a" * 20_000_001, "limit of 20"),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_file_is_read_by_its_content(kind):
    data, text = FILES[kind]
    assert Attachment.read("a.bin", data).text == text
    assert Attachment.from_base64("a", f"data:a/b;base64,{base64.b64encode(data).decode()}").text == text


@pytest.mark.parametrize("kind", REFUSED)
def test_a_file_that_cannot_be_read_whole_is_refused_by_name(kind):
    data, words = REFUSED[kind]
    with pytest.raises(InputError, match=f"^mine.*{words}"):
        Attachment.read("mine", data)


def test_a_pdf_has_limits_on_pages_time_and_text(monkeypatch):
    for limits, words in ((FileLimits(reading_s=-1), "within"), (FileLimits(characters=5), "limit of 5 characters")):
        with pytest.raises(InputError, match=words):
            Attachment.read("a.pdf", pdf("One", "Two"), limits)
    monkeypatch.setattr(attachments, "MAX_PDF_PAGES", 1)
    with pytest.raises(InputError, match="has 2 pages"):
        Attachment.read("a.pdf", pdf("One", "Two"))


def test_scanned_pages_among_others_are_named_to_the_person_and_the_model():
    file = Attachment.read("a.pdf", pdf("One", "", "Three"))
    assert "[Page 2 has no text.]" in file.text
    assert [(notice.severity, "1 page with no text (2)" in notice) for notice in file.warnings] == [("serious", True)]


@settings(max_examples=60)
@given(st.sampled_from(["pdf", "word"]), st.integers(0, 600), st.binary(max_size=8))
def test_a_damaged_file_is_read_or_refused_and_never_crashes(kind, place, noise):
    data = FILES[kind][0]
    with contextlib.suppress(InputError):
        assert Attachment.read("a", data[:place] + noise + data[place + 4 :]).text.strip()


def test_the_model_reads_the_files_before_the_text():
    files = [Attachment(name='a "b".txt', text="One\n")]
    expected = '<file name="a \\"b\\".txt">\nOne\n</file>\n\nWhy?'
    assert Request(prompt="Why?", files=files).conversation()[0].content == expected
    assert Request(messages=[Message(role="user", content="Why?", files=files)]).conversation()[0].content == expected
