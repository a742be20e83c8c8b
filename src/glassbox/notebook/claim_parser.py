"""Parses one clause of a scientist's free prose, such as "attend from end to IO", into a `Claim`."""

import re
from typing import NamedTuple

from glassbox.records.claims import EVERY_TOKEN, RELATIONS, Claim, ClaimKind, Relation

_INPUTS = {"queries": "q", "query": "q", "keys": "k", "key": "k", "values": "v", "value": "v"}
_RECEIVERS = {"heads": "head", "movers": "head", "MLPs": "mlp", "logits": "resid"}
_RELATIONS: dict[str, Relation] = {wording: name for name, wording in RELATIONS.items()}
_RELATIONS["the previous token"] = "previous_token"
_POSITION = r"-?\w+(?:[+-]\d+)?"
_ONE_SITE = r"(?:\d+\.|L\d|mlp\d|attn\d|resid\d)[\w.:@+-]*"
_SITES = rf"{_ONE_SITE}(?:(?:, and |, | and ){_ONE_SITE})*"
_ROLES = rf"the (?:[\w-]+ ){{0,3}}?(?P<role>{'|'.join(_RECEIVERS)})"
_KEYS = rf"(?:positions? |, at )?(?P<keys>{_POSITION}(?:(?:, and |, | and ){_POSITION})*)"
_QUERY = rf"(?:from (?P<query>{EVERY_TOKEN}|{_POSITION}) )?"
_NEEDED = "(?:is|are) needed|ha(?:s|ve) an effect"
_GRAMMAR: tuple[tuple[ClaimKind, str, str], ...] = (
    (
        "attends",
        "attends?",
        rf"attends? {_QUERY}to (?P<relation>{'|'.join(_RELATIONS)})?(?:{_KEYS})?",
    ),
    ("copies", "copy|copies", r"cop(?:y|ies)(?: what (?:it|they) attends? to)?"),
    (
        "feeds",
        "feeds?",
        rf"feeds? (?:the (?P<input>{'|'.join(_INPUTS)}) of )?(?:{_ROLES}|(?:heads? )?(?P<sites>{_SITES}))",
    ),
    (
        "writes",
        "writes? (?:against )?the answer",
        r"writes? (?:against )?the answer(?P<ablated> when the main writers are ablated)?",
    ),
    ("carries", "carry|carries|[Cc]arried by", rf"carr(?:y|ies) (?:the step )?(?P<step>\w+)|[Cc]arried by {_SITES}"),
    ("matters", "acts? at", rf"acts? at (?P<query>{_POSITION})"),
    ("matters", _NEEDED, rf"(?:{_NEEDED})(?: too)?"),
)
"""For each kind of claim, the verb that signals it, and the whole wording with which a clause claims nothing else."""
_NEGATION = re.compile(r"\b(?:not|no|never|neither|nor|without|hardly|barely)\b|n't")


class ParsedClaim(NamedTuple):
    claim: Claim
    verb: re.Match[str]
    is_complete: bool
    """Whether the claim covers all of the clause from its verb on."""


def parse_claim(clause: str, step: str | None) -> ParsedClaim | None:
    """Return the claim that a clause makes. `step` is the function of the program in which the clause stands."""
    verbs = [
        (verb, kind, whole) for kind, signal, whole in _GRAMMAR if (verb := re.search(rf"\b(?:{signal})\b", clause))
    ]
    if not verbs or _NEGATION.search(clause):
        return None
    verb, kind, whole = min(verbs, key=lambda each: each[0].start())
    predicate = re.split(r":\s|, in logits", clause[verb.start() :])[0]
    match = re.fullmatch(whole, predicate)
    words = {name: text for name, text in match.groupdict().items() if text} if match else {}
    claim = Claim(
        kind=kind,
        position=words.get("query"),
        keys=_split_list(words.get("keys")),
        relation=_RELATIONS.get(words.get("relation", "")),
        receiver=_INPUTS.get(words.get("input", "")) or _RECEIVERS.get(words.get("role", "")),
        receiver_role=words.get("role", ""),
        receiver_sites=_split_list(words.get("sites")),
        step=words.get("step", step),
        is_negative="against" in predicate,
        is_backup="ablated" in words,
    )
    return ParsedClaim(claim, verb, bool(match) and predicate == clause[verb.start() :])


def _split_list(text: str | None) -> list[str]:
    return re.split(r", and |, | and ", text) if text else []
