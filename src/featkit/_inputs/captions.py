"""Caption lists: an id, a start, an end and a sentence, separated by tabs. An id may repeat."""

from collections import Counter
from collections.abc import Iterator

from featkit._inputs.segments import Segment
from featkit._streams.framing import key_problem
from featkit._streams.lines import KeyedList
from featkit._streams.names import SPACE

CAPTION_FORM = "ID<tab>START<tab>END<tab>SENTENCE"


def read_captions(file: KeyedList) -> Iterator[tuple[Segment, str]]:
    """Each line as a segment of its id, keyed `id-NNNN`, and its sentence."""
    seen: Counter[str] = Counter()
    for line, text in file.lines():
        name, *fields = (field.strip(SPACE) for field in text.split("\t", 3))
        if len(fields) < 2:
            file.malformed(line, text)
        elif problem := key_problem(name):
            file.refuse(line, problem, "Rename it.")
        elif (start := file.number(line, fields[0], f"the start of {name}")) is None or (
            end := file.number(line, fields[1], f"the end of {name}")
        ) is None:
            pass
        elif end < start:
            file.refuse(line, f"{name} ends at {fields[1]} s, before its start at {fields[0]} s")
        else:
            yield (
                Segment(f"{name}-{seen[name]:04d}", name, start, end, None, line),
                "".join(fields[2:]),
            )
            seen[name] += 1
