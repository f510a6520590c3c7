"""Write the generated pages again. This is `make reference`."""

from scripts.manual import pages

for file, text in pages.current().items():
    file.write_text(text, encoding="utf-8")
