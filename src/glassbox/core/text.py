"""Users' text on its way to a terminal, a plot or a report."""


def printable(text: str) -> str:
    """With control characters spelled out, so that they neither drive a terminal nor break a file."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
