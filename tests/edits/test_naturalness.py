"""The likelihoods by which edited prompts are filtered."""

from types import SimpleNamespace

from support.session import close

from glassbox.backends.load import open_backend
from glassbox.backends.protocol import ModelSource
from glassbox.edits.naturalness import token_logprobs


def test_prompts_that_share_prefixes_each_get_their_own_log_probabilities(checkpoint, family, oracle):
    backend = open_backend("local-full", ModelSource(str(checkpoint(family))))
    context = SimpleNamespace(run=lambda plan, label: backend.run(plan))
    prompts = [(5, 6, 7), (5, 6, 7, 8, 9), (5, 6, 9, 8, 9), (4, 6, 7, 8), (5, 6), (5,), (5, 6, 9, 8, 9), (5, 5, 5, 5)]
    for prompt, found in zip(prompts, token_logprobs(context, prompts), strict=True):
        close(found, [0, *(oracle.logprob(list(prompt[:at]), [prompt[at]]) for at in range(1, len(prompt)))])
