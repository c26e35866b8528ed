"""Reads a report as a browser would."""

from html.parser import HTMLParser


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.links, self.rows, self._in_cell = set(), [], [], False
        self.feed((folder / "report.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]
        if tag == "tr":
            self.rows.append([])
        elif tag in ("th", "td"):
            self.rows[-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("th", "td")

    def handle_data(self, data):
        if self._in_cell:
            self.rows[-1][-1] += data
