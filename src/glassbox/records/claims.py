"""Claims about sites, as data. `notebook/claim_checks.py` checks them against the experiments that they cite.

The built-in scientist states its claims in this form, and `Statement.text` words them:

    The mover heads 9.9, 9.6 attend from end to position IO (e14), and write the answer (e7).

Free prose from any other scientist is parsed into the same form by `notebook/sentences.py`.
"""

from typing import Annotated, Literal

from pydantic import Field

from glassbox.records.base import Record

EVERY_TOKEN = "each token"
Relation = Literal["previous_token", "duplicate_token", "induction", "answer", "wrong", "itself"]
RELATIONS: dict[Relation, str] = {
    "previous_token": "the token before",
    "duplicate_token": "the earlier copy of that token",
    "induction": "the token after the earlier copy",
    "answer": "the answer's token",
    "wrong": "the wrong answer's token",
    "itself": "itself",
}
"""The relations of a key to its query that the attention primitive measures, with their wording."""
ROLES_IN_WORDS: dict[str, str] = {
    "cue": "the cue",
    "after the cue": "the token after the cue",
    "between": "the later tokens",
    "end": "the last token",
}
"""The roles of positions in `information_flow`, with their wording."""
INPUTS = {"q": "queries", "k": "keys", "v": "values"}

ClaimKind = Literal["attends", "copies", "feeds", "writes", "carries", "flows", "matters", "prose"]
RoleName = Annotated[str, Field(pattern=r"^([\w-]+( [\w-]+){0,4})?$")]
"""A scientist's own name for some sites, such as "mover heads". It is not checked."""


def flow_in_words(what: str, source: str | None, at: str) -> str:
    if source in (None, at):
        return f"transform {what} at {ROLES_IN_WORDS[at]}"
    return f"move {what} from {ROLES_IN_WORDS[source or '']} to {ROLES_IN_WORDS[at]}"


class Claim(Record):
    """One thing that some sites do."""

    kind: ClaimKind
    cites: list[str] = []
    only: list[str] = []
    """The heads that the claim is about, if not all of its statement's sites."""
    position: str | None = None
    """Where the sites act. For attention, this is the query."""
    keys: list[str] = []
    relation: Relation | None = None
    receiver: str | None = None
    """The kind of hook point that the sites feed, such as q or mlp."""
    receiver_role: RoleName = ""
    receiver_sites: list[str] = []
    step: str | None = None
    is_negative: bool = False
    is_backup: bool = False
    prose: str = ""
    """The words of a claim that no check covers, from its verb on."""

    def predicate(self, is_singular: bool = False) -> str:
        """Word the claim from its verb on."""
        verb, _, rest = self._plural().partition(" ")
        if self.only:
            return f"heads {', '.join(self.only)} {verb} {rest}"
        if not is_singular:
            return f"{verb} {rest}"
        verb = "has" if verb == "have" else f"{verb[:-1]}ies" if verb.endswith("y") else f"{verb}s"
        return f"{verb} {rest.replace('they attend', 'it attends')}"

    def _plural(self) -> str:
        match self.kind:
            case "attends":
                target = RELATIONS[self.relation] if self.relation else f"position {' and '.join(self.keys)}"
                return f"attend from {self.position} to {target}"
            case "copies":
                return "copy what they attend to"
            case "feeds":
                return f"feed the {INPUTS.get(self.receiver or '', 'input')} of the {self.receiver_role}"
            case "writes":
                condition = " when the main writers are ablated" if self.is_backup else ""
                return f"write {'against ' if self.is_negative else ''}the answer{condition}"
            case "carries":
                return f"carry the step {self.step}"
            case "flows":
                against = ", against the answer" if self.is_negative else ""
                return flow_in_words("the difference", next(iter(self.keys), None), self.position or "") + against
            case "matters":
                return f"act at {self.position}" if self.position else "have an effect"
        return self.prose


class Statement(Record):
    """One sentence: some sites, a name for their role, and what they do."""

    role: RoleName
    sites: list[str]
    claims: list[Claim] = Field(min_length=1)

    @property
    def is_singular(self) -> bool:
        return len(self.sites) == 1 and self.role.endswith("s") and not self.role.endswith("ies")

    @property
    def name(self) -> str:
        return self.role.removesuffix("s") if self.is_singular else self.role

    @property
    def text(self) -> str:
        *clauses, last = (f"{claim.predicate(self.is_singular)} ({', '.join(claim.cites)})" for claim in self.claims)
        subject = f"The {self.name} {', '.join(self.sites)}".rstrip()
        return f"{subject} {', '.join(clauses)}, and {last}." if clauses else f"{subject} {last}."
