"""Accounts of six behaviors of GPT-2 small, written by hand from the published ones. No scientist is shown them."""

from support.accounts import agreement, facts, greater_than, induction, ioi, succession

ACCOUNTS = {
    module.__name__.rpartition(".")[2]: module.account
    for module in (greater_than, agreement, succession, facts, ioi, induction)
}
"""Each runs what it needs in a session of GPT-2, and returns the arguments of its attempt."""
