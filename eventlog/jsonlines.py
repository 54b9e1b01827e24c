"""JSON on one line that is safe to split, and to show in a terminal."""

import re

import msgspec

# Controls, line and paragraph separators, the marks that reorder text, and what
# an undecodable file name leaves behind.
UNSAFE_CHARACTERS = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufeff]"
)
_encode = msgspec.json.Encoder().encode


def json_text(value: object) -> str:
    """JSON allows U+2028 and its like unescaped, but many tools break a line there."""
    text = _encode(value).decode()
    if text.isascii() and "\x7f" not in text:
        return text
    return UNSAFE_CHARACTERS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
