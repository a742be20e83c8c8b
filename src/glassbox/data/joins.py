"""Says whether running text has a space between a prompt and its answer. One rule serves every script."""

import re
import unicodedata

_UNSPACED = re.compile("CJK|IDEOGRAPHIC|HIRAGANA|KATAKANA|BOPOMOFO|FULLWIDTH|HALFWIDTH|THAI|LAO|KHMER|MYANMAR|TIBETAN")
"""The names of characters start like this in the scripts that put no space between words."""
_ENDS_A_CLAUSE = ".,:;?!…।॥،؛؟۔։።"  # noqa: RUF001
_QUOTATION = re.compile(r"""(?<!\w)(?:"[^"]*[^"\s]"|'[^']*[^'\s]'|‘[^‘]+’|«[^«]+»|»[^»]+«|„[^„]+“)\Z|”\Z""")  # noqa: RUF001
_AWAITS_A_VALUE = re.compile(r"(?:\s(?:[-=]>|[=→—+×])|(?<!\S)[^\W\d]+[.,:;?!]|\d, -?\d+,)\Z")  # noqa: RUF001
"""A prompt ends with an operator that stands alone, with a word and its punctuation, or within a list of numbers."""
_CHOICE_OR_PRICE = re.compile(r"\([A-Z]\)|[$€£]\d")
_LOOKED_AT = 2000


def lacks_space(text: str, answer: str) -> bool:
    """There is none in '17' + '33', in '2+2=' + '4', in 'don’' + 't', or before most signs."""  # noqa: RUF002
    text = text[-_LOOKED_AT:]
    bases = (character for character in reversed(text) if not _is_a_modifier(character))
    last, before, start = next(bases, ""), next(bases, ""), answer[0]
    if not last or _is_unspaced(last) or _is_unspaced(start):
        return False
    is_a_value = start.isalnum() or bool(_CHOICE_OR_PRICE.match(answer))
    if _AWAITS_A_VALUE.search(text):
        return is_a_value or bool(re.match(r"-\d", answer))
    if last.isalpha() or not start.isalpha():
        return last.isalpha() and is_a_value
    is_a_picture = unicodedata.category(last) == "So" and ord(last) >= 0x2600
    ends_a_number = last.isdigit() or (before.isdigit() and last == "%")
    return ends_a_number or last in _ENDS_A_CLAUSE + ")" or is_a_picture or bool(_QUOTATION.search(text))


def _is_a_modifier(character: str) -> bool:
    """An accent, a vowel sign and an emoji's skin tone belong to the character before them."""
    is_a_mark = unicodedata.category(character) in ("Mn", "Mc", "Me", "Cf")
    return is_a_mark or unicodedata.name(character, "").startswith("EMOJI MODIFIER")


def _is_unspaced(character: str) -> bool:
    return bool(_UNSPACED.match(unicodedata.name(character, "")))
