"""Keys as file names. A key is escaped only where it would leave its folder or be hidden."""

import re

_NEEDS_ESCAPE = re.compile(r"/|^\.|%(?=2[5EF])")
_ESCAPED = re.compile(r"%(2[5EF])")


def file_stem(key: str) -> str:
    return _NEEDS_ESCAPE.sub(lambda match: f"%{ord(match[0]):X}", key)


def key_of_stem(stem: str) -> str:
    return _ESCAPED.sub(lambda match: chr(int(match[1], 16)), stem)
