"""Says whether running text has a space between a prompt and its answer. One rule serves every script."""

import re
import unicodedata

_UNSPACED = re.compile("CJK|IDEOGRAPHIC|HIRAGANA|KATAKANA|BOPOMOFO|FULLWIDTH|HALFWIDTH|THAI|LAO|KHMER|MYANMAR|TIBETAN")
"""The names of characters start like this in the scripts that put no space between words."""
_ENDS_A_CLAUSE = ".,:;?!…।॥،؛؟۔։።"  # noqa: RUF001
_QUOTATION = re.compile(r"""(?<!\w)(?:"[^"]*[^"\s]"|'[^']*[^'\s]'|‘[^‘]+’|«[^«]+»|»[^»]+«|„[^„]+“)\Z|”\Z""")  # noqa: RUF001
_LOOKED_AT = 2000


def lacks_space(text: str, answer: str) -> bool:
    """There is none in '17' + '33', in '2+2=' + '4', in 'don’' + 't', or before a sign."""  # noqa: RUF002
    bases = (character for character in reversed(text) if not _is_a_modifier(character))
    last, before = next(bases, ""), next(bases, "")
    start = answer[0]
    if not (last and start.isalnum()) or _is_unspaced(last) or _is_unspaced(start):
        return False
    if last.isalpha() or (before, last) == (" ", "="):
        return True
    if not start.isalpha():
        return before.isalpha() and last in _ENDS_A_CLAUSE
    is_a_picture = unicodedata.category(last) == "So" and ord(last) >= 0x2600
    return (
        last.isdigit() or last in _ENDS_A_CLAUSE + ")%" or is_a_picture or bool(_QUOTATION.search(text[-_LOOKED_AT:]))
    )


def _is_a_modifier(character: str) -> bool:
    """An accent, a vowel sign and an emoji's skin tone belong to the character before them."""
    is_a_mark = unicodedata.category(character) in ("Mn", "Mc", "Me", "Cf")
    return is_a_mark or unicodedata.name(character, "").startswith("EMOJI MODIFIER")


def _is_unspaced(character: str) -> bool:
    return bool(_UNSPACED.match(unicodedata.name(character, "")))
