"""The built-in scientist's constants.

Each is a share, a number of rows or a bound on work, so none depends on the model's size. The lab's own thresholds are
in `core/thresholds.py`.
"""

# Shares

MAJORITY = 0.5
"""The line between mostly and seldom, wherever one is needed."""
NEARLY_ALL = 0.9
"""A result on working rows is safe from this share on, since verification asks for 0.8 on other rows."""
MAJOR_EFFECT = 0.15
"""A member with this share of the behavior is a main one."""
PATTERN_SCORE = 0.2
"""A head earns a classic name, such as induction, from this score on repeated random tokens."""
FAITHFULNESS_MARGIN = 0.2
"""A circuit's faithfulness may be this far from 1. Verification allows 0.3, on other rows."""
EDGE_SHARES = [0.4 / 1.5**steps for steps in range(16)]
"""A circuit of edges has one of these shares of them."""
TOKEN_DEPTHS = (1 / 6, 1 / 12, 1 / 3)
"""What a token means is sought in the residual stream at these shares of the model's depth, in this order."""

# Rows

ROWS = 64
"""An experiment takes this many short prompts, or half of that where it has many variants."""
SHORT_PROMPT = 32
"""Longer prompts than this come in fewer rows, so that an experiment has about as many tokens."""
MIN_EXPERIMENT_ROWS = 8
MIN_SHARE = 1 / 4
"""However long they are, it takes that many rows, and this share of what it would take of short ones."""
BRIEF_SHARE = 1 / 2
"""An investigation from one prompt takes this share of the rows. So does one of a large model, except to fit."""
FAMILY_HOLDOUT = 0.64
"""This share of a grown family is held out, which is enough for two attempts."""
TRACED_TOKENS = 1000
"""Causal tracing takes so many draws of noise that they, times the square of the tokens that it reaches, make this."""
OBSERVED_ROWS = 256
CUE_PAIRS = 96
"""Features are fitted on the variations of this many rows."""
TABLE_ROWS = 2048
"""A spectrum over two numbers needs much of their table."""

# Large models

EXPENSIVE_SWEEP_FLOPS = 1e10
"""From this much arithmetic for one token at every site on, sites are screened by layers first."""
PASSES = (60, 240)
"""An investigation mostly takes as long as this many passes over the rows on which features are fitted."""
SECONDS_BESIDE_THE_MODEL = 30

# The search for programs

OPERATION_BITS = 10
"""A program's length is in bits: this many for each unit of its operations' cost, and the entries of its table."""
MISS_BITS = 4
"""A miss costs this many bits, and those that name the right output."""
MAX_TERM_COST = 10
"""No costlier term is built."""
CHEAP = 6
"""The keys of a table with two cost at most this, and a rule that stands in where another fails half of it."""
RIVAL_COST = 2
"""Once a rule fits, terms that cost this much more are still built, as its rivals."""
MAX_TERMS = 120_000
"""The search builds at most this many terms, which bounds its time."""
MAX_BYTES = 2**29
"""Their values hold at most this many bytes, which bounds its memory."""
MAX_SCORED = 100
"""How many of the best candidate terms of each cost are tried on all prompts."""
SAMPLE_CELLS = 2**14
"""Terms are enumerated on a sample of prompts with about this many tokens. Only candidates are tried on all."""
SMALL_SET = 8
"""A closed set of tokens, such as a template's prepositions or a table's second key, has at most this many."""
MAX_EXTRA_MODULI = 8
"""How many moduli beyond the largest number in the rows are tried."""
MAX_NUMBER_LENGTH = 7
MAX_SEQUENCE_GAP = 7
MAX_DAS_RANK = 16
MAX_TRACED_STAGES = 8
EDITED_POSITIONS = 12
LOW_CONFIDENCE_WEIGHT = 0.25
"""An edited prompt counts this much where the model is less sure than on the task."""
ABSTENTION_CREDIT = {"working": 0, "shifted": 0.5, "edited": 0.75}
"""Giving no output earns this much. An edit may have removed what the task needs, but a shift has not."""
EDITS_WEIGHT = 32
"""All edits or shifted prompts of one kind together count as at most this many rows."""
OUTSIDE_THE_TASK = 0.4
"""Missing more than this share of one such kind costs no more, since such prompts may lie outside the task."""

# Rounds

RIVALS = 3
ROUNDS = 3
"""Counterexamples are fed back, and verification is attempted, at most this often."""

# The budget

RESERVE_AFTER_RULE = 8
"""An experiment that seeks the rule runs only if this many are left after it, for the later stages."""
RESERVE_AFTER_SITES = 5
"""The same holds of one that seeks a step's sites or the circuit."""
RESERVE_AFTER_SPECTRUM = 3
RESERVE_AFTER_DETAIL = 2
"""The same holds of one that only adds a detail, such as a head's role."""


# What a finding lists
SHOWN_TOKENS = 8
SHOWN_ENTRIES = 4
SHOWN_SITES = 32
