"""Accounts of behaviors of GPT-2 small and pythia-70m, written by hand. No scientist is shown them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from support.accounts import agreement, bracket, facts, greater_than, induction, ioi, pronoun, succession, vote

GPT2, PYTHIA = "gpt2", "EleutherAI/pythia-70m"


@dataclass(frozen=True)
class Account:
    model: str
    write: Callable[..., dict]
    """Runs what it needs in a session of the model, and returns the arguments of its attempt. It takes a seed."""
    deserves: str = "variables"


ACCOUNTS = {
    "agreement_at_movers": Account(GPT2, partial(agreement.at_heads, model="gpt2")),
    "agreement_in_subspace": Account(GPT2, agreement.in_subspace),
    "greater_than": Account(GPT2, greater_than.account),
    "start_year_alone": Account(GPT2, greater_than.start_year_alone),
    "bracket": Account(GPT2, partial(bracket.either_kind, model="gpt2")),
    "parenthesis": Account(GPT2, partial(bracket.single_answer, model="gpt2")),
    "induction": Account(GPT2, induction.account, "circuit"),
    "induction_as_copying": Account(GPT2, induction.as_copying),
    "ioi": Account(GPT2, ioi.account, "circuit"),
    "ioi_with_both_signals": Account(GPT2, ioi.with_both_signals),
    "ioi_as_copying": Account(GPT2, ioi.as_copying),
    "succession": Account(GPT2, succession.account),
    "facts": Account(GPT2, facts.account),
    "pythia_vote": Account(PYTHIA, vote.account),
    "pythia_pronoun": Account(PYTHIA, pronoun.at_heads),
    "pythia_pronoun_in_subspace": Account(PYTHIA, pronoun.in_subspace),
    "pythia_pronoun_by_feature": Account(PYTHIA, pronoun.by_feature),
    "pythia_agreement": Account(PYTHIA, partial(agreement.at_heads, model="pythia")),
    "pythia_bracket": Account(PYTHIA, partial(bracket.either_kind, model="pythia")),
    "pythia_parenthesis": Account(PYTHIA, partial(bracket.single_answer, model="pythia")),
    "pythia_vote_in_subspace": Account(PYTHIA, vote.in_subspace),
}
