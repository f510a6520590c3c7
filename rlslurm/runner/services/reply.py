"""How far a service has got with its answer to a request."""

import re

REQUEST = re.compile(rb"(GET|HEAD|POST|PUT|PATCH|DELETE|OPTIONS) ")
_CLOSES = re.compile(rb"(?i)\r\nconnection: *close|\A(?![\s\S]*keep-alive)[^\r]*HTTP/1\.0")
_LAST_CHUNK = b"\r\n0\r\n\r\n"


class Reply:
    """One in another protocol than HTTP, or with no stated length, is never whole."""

    def __init__(self, request: bytes) -> None:
        self.request = request.partition(b"\r\n\r\n")[0]
        self.awaits_head = bool(REQUEST.match(request))
        self.is_whole = self.is_chunked = self.closes = False
        self.left: int | None = None
        self.last = b""

    @property
    def is_cut_short(self) -> bool:
        """Whether the client could tell that something is missing, if the connection ended now."""
        return not self.is_whole and (self.awaits_head or self.is_chunked or self.left is not None)

    def feed(self, data: bytes) -> None:
        self.last += data
        if self.awaits_head:
            head, found, data = self.last.partition(b"\r\n\r\n")
            if not found:
                return
            self.awaits_head, self.closes = False, bool(_CLOSES.search(head) or _CLOSES.search(self.request))
            self.is_chunked = bool(re.search(rb"(?i)\r\ntransfer-encoding:[^\r]*chunked", head))
            if self.request.startswith(b"HEAD ") or re.match(rb"\S+ [23]04", head):
                self.left = 0
            elif length := re.search(rb"(?i)\r\ncontent-length: *(\d+)", head):
                self.left = int(length[1])
        self.last = self.last[-len(_LAST_CHUNK) :]
        if self.left is not None:
            self.left -= len(data)
        self.is_whole = self.left <= 0 if self.left is not None else self.is_chunked and self.last == _LAST_CHUNK
