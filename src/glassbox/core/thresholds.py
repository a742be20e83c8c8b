"""The thresholds that a hypothesis must meet."""

from pydantic import Field

from glassbox.core.schema import Schema

MIN_VERDICT_ROWS = 50
"""An attempt on fewer rows is partial at best."""
MAX_SEED_ROWS = 12
"""A family is grown from at most this many rows."""
MAX_EMPTY_CIRCUIT_RATE = 0.7
"""An empty circuit that prefers the answer on this share of rows may still carry the task."""

MIN_EFFECT = 0.02
"""The least share of the behavior that counts as an effect, in any experiment."""
MIN_ATTENTION = 0.1
"""The least attention that is worth naming."""
MIN_COPY_SCORE = 0.5
"""The copy score from which a head counts as copying."""

# `explains` means the same in every report, so these cannot be overridden.
SHIFTED_AGREEMENT = 0.8
MIN_COVERAGE = 0.5
"""To explain the variables, a program must make a prediction on this share of each kind of shifted row."""
LOGIT_SIZE = 0.5
"""The least overlap of a program's logit differences with the model's. 0.5 is an error by a factor of two."""
FROM_THE_CUE = 0.8
"""The least share of changed answers that a program must get without the features of unchanged tokens."""
MAX_IGNORED_EFFECT = 0.25
"""A step that the model ignores may move its logit difference by this share of that difference."""
MAJORITY = 0.5
"""A step is refuted below this share of its sites' effect, and its sites must move the model on this share of pairs."""
RECOVERED_KL = 0.7
SAME_OUTPUT = 0.9
BEYOND_MEAN_PATTERN = 0.05
"""The program must recover this much more of the KL than the template's mean pattern does."""


class Thresholds(Schema):
    behavior: float = Field(0.7, description="The least share of rows on which the model prefers the answer.")
    agreement: float = Field(0.9, description="The least share of rows on which predict matches the model.")
    alone: float = Field(0.7, description="The least faithfulness: the share that the circuit keeps alone.")
    alone_max: float = Field(1.3, description="The most faithfulness. Leaving out negative heads overshoots.")
    ablated: float = Field(0.5, description="The largest share that is left when the circuit is ablated.")
    control: float = Field(0.05, description="The largest p-value against random sets.")
    mechanism: float = Field(0.8, description="The least share of its sites' effect that confirms a step.")
