"""`make docs`: write the reference pages."""

from tools.reference import pages

for path, text in pages().items():
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
