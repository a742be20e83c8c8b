"""The attribution graph of one prompt, as it is stored. All its sizes are in logits."""

from glassbox.records.base import Record


class GraphNode(Record):
    site: str
    score: float
    """Its direct effect on the logit."""
    influence: float
    """Its total effect: its score plus all its edges, including those to nodes that were not kept."""
    group: int


class Link(Record):
    """An edge between two nodes or two groups, by their indices."""

    sender: int
    receiver: int
    value: float


class GroupExample(Record):
    """A token at which a group is active. An activity of 1 equals that in the prompt."""

    before: str
    token: str
    activity: float


class GroupTest(Record):
    """What the real model does with a group set to zero."""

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
    """Its members' influence, less the edges among them, which would count twice."""
    promotes: list[str]
    suppresses: list[str]
    examples: list[GroupExample]
    test: GroupTest

    @property
    def is_borne_out(self) -> bool:
        """Return whether the intervention moves the logit the predicted way, by at least a quarter as much."""
        return self.influence != 0 and self.test.lost / self.influence >= 0.25


class PromptGraph(Record):
    tokens: list[str]
    nodes: list[GraphNode]
    edges: list[Link]
    groups: list[NodeGroup]
    group_edges: list[Link]
