"""Class names and their text prompts for language-conditioned models."""

import re
from collections.abc import Iterable, Mapping

from cascade_hqp.core.errors import InputError

MAX_CLASSES = 5000

# Names as `"a,b=phrase"`, as a list of such entries, or as a mapping to phrases.
ClassSpec = str | Iterable[str] | Mapping[str, str]

_KNOWN_PHRASES = {"diningtable": "dining table", "pottedplant": "potted plant", "tvmonitor": "television"}


def parse_class_phrases(classes: ClassSpec) -> dict[str, str]:
    """Map each class name to its phrase, in input order. The default phrase is the name."""
    if isinstance(classes, Mapping):
        pairs = list(classes.items())
    else:
        entries = re.split(r"[,\n\uff0c]", classes) if isinstance(classes, str) else classes
        pairs = [entry.partition("=")[::2] for entry in entries if entry.strip()]
    if not 1 <= len(pairs) <= MAX_CLASSES:
        raise InputError(f"Give from 1 to {MAX_CLASSES:,} classes, such as 'cat,dog'; got {len(pairs):,}.")
    phrases: dict[str, str] = {}
    seen: dict[tuple[str, str], str] = {}
    for raw_name, raw_phrase in pairs:
        name = raw_name.strip()
        phrase = raw_phrase.strip() or _KNOWN_PHRASES.get(name.lower(), name)
        phrase = " ".join(phrase.replace("_", " ").split())
        if not name or not re.search(r"\w", phrase):
            raise InputError(f"'{name}={phrase}' is not a class. Write a name, or name=phrase.")
        for key in (("name", name.casefold()), ("phrase", phrase.casefold())):
            if key in seen:
                raise InputError(
                    f"The classes '{seen[key]}' and '{name}' have the same {key[0]}. Change one."
                )
            seen[key] = name
        phrases[name] = phrase
    return phrases
