"""Declares the attribution graph of one prompt, as it is stored. All its sizes are in logits."""

from glassbox.records.base import Record


class GraphNode(Record):
    site: str
    score: float
    """It writes this straight to the logit."""
    influence: float
    """This is its score and all its edges, to nodes that were kept or not."""
    group: int


class Link(Record):
    """The ends are indices of nodes, or of groups."""

    sender: int
    receiver: int
    value: float


class GroupExample(Record):
    """The group is this active at this token, where 1 is as active as in the prompt."""

    before: str
    token: str
    activity: float


class GroupTest(Record):
    """This is what the real model does with a group set to zero."""

    lost: float
    probability: float
    says: str


class NodeGroup(Record):
    name: str
    kind: str
    position: int
    layers: tuple[int, int]
    reads: int | None
    """Its heads take most of their kept input from this position."""
    score: float
    influence: float
    """This is its members' influence, less the edges among them, which would count twice."""
    promotes: list[str]
    suppresses: list[str]
    examples: list[GroupExample]
    test: GroupTest

    @property
    def is_borne_out(self) -> bool:
        """Say whether the intervention moves the logit the predicted way, by at least a quarter as much."""
        return self.influence != 0 and self.test.lost / self.influence >= 0.25


class PromptGraph(Record):
    tokens: list[str]
    nodes: list[GraphNode]
    edges: list[Link]
    groups: list[NodeGroup]
    group_edges: list[Link]
