"""The attribution graph of one prompt, as it is stored. Scores, influences and edge weights are in logits."""

from glassbox.records.base import Record

_MIN_SHARE_OF_PREDICTED_EFFECT = 0.25


class GraphNode(Record):
    site: str
    score: float
    """Its direct effect on the logit."""
    influence: float
    """Its total effect in the linearized model: its score plus its outgoing edges, even to nodes that were pruned."""
    group: int
    """An index into the graph's `groups`."""


class GraphEdge(Record):
    """An edge between two nodes or two groups, by their indices."""

    sender: int
    receiver: int
    value: float


class GroupExample(Record):
    """A token at which a group is active. `activity` is relative to its activation on the explained prompt."""

    before: str
    token: str
    activity: float


class GroupAblation(Record):
    """The real model's output when a group is zero-ablated."""

    lost: float
    """The drop in the explained logit."""
    probability: float
    """The answer's probability."""
    says: str
    """The top token."""


class NodeGroup(Record):
    """A supernode: nodes of one kind and sign, at one position and a similar depth."""

    name: str
    kind: str
    """Such as "heads", "features", "SAE error" or "embedding"."""
    position: int
    layers: tuple[int, int]
    """The first and the last, inclusive."""
    reads: int | None
    """The other position that supplies most of its input within the graph, if there is one."""
    score: float
    influence: float
    """Its members' influence, less the edges among them, which would count twice."""
    promotes: list[str]
    suppresses: list[str]
    examples: list[GroupExample]
    test: GroupAblation

    @property
    def is_borne_out(self) -> bool:
        """Return whether ablation confirms the group: the logit moves the predicted way, and far enough."""
        return self.influence != 0 and self.test.lost / self.influence >= _MIN_SHARE_OF_PREDICTED_EFFECT


class PromptGraph(Record):
    tokens: list[str]
    nodes: list[GraphNode]
    edges: list[GraphEdge]
    groups: list[NodeGroup]
    group_edges: list[GraphEdge]
