"""Has the model reword prompts, so that the cue stays and its surroundings change.

Each rewording is a *splice*: the prompt is cut, the model writes a few tokens, and the prompt resumes at a place where
the model finds that natural. The same splice is made in the row's counterfactual, so that the behavior can be checked.
"""

import random
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from glassbox.core.plan import Array, Plan, Scores
from glassbox.core.tokenizer import Tokens, shared_prefix
from glassbox.data.rows import Example
from glassbox.edits.counterfactuals import MinimalPair
from glassbox.edits.naturalness import MAX_CONTEXT_LOSS, token_logprobs, typical_logprobs
from glassbox.edits.token_edits import TokenEditor
from glassbox.execution.context import ExperimentContext
from glassbox.execution.rows import Rows
from glassbox.methods.generation import sample
from glassbox.methods.model_output import tokens_of

_WRITTEN = 4
"""The model writes up to this many tokens at a time."""
_HALF = 0.5
_MAX_DECOY = 3
_MAX_SKIPPED = 8
MAX_ADDED = 2 * _WRITTEN + _MAX_DECOY + 2
"""A splice adds at most this many tokens."""

_Spelling = Callable[[str], str]
_OPENING_SPELLINGS: tuple[_Spelling, ...] = (str, " {}".format, lambda word: f" {word.strip().lower()}")
"""After an opening, a prompt's first word may need a space, or lose its capital."""


@dataclass(frozen=True, eq=False)
class Splice:
    """Replaces a row's tokens from `start` to `stop` with `text`."""

    pair: MinimalPair
    start: int
    stop: int
    text: Tokens = ()
    imposed: range = range(0)
    """These tokens of the text were put in by the lab, and not written by the model."""
    spelling: _Spelling | None = None
    """How the token at `stop` is spelled afterwards."""

    @property
    def keeps_cue(self) -> bool:
        return not any(self.start <= index < self.stop for index in self.pair.cue)


class Reworder:
    """Makes one splice, or none, for each of some pairs. `read` lists the positions that must not be deleted."""

    def __init__(
        self,
        context: ExperimentContext,
        rows: Rows,
        editor: TokenEditor,
        read: Callable[[Example], Collection[int]],
        generator: random.Random,
    ) -> None:
        self._context = context
        self._editor = editor
        self._read = read
        self._generator = generator
        self._tokens = sorted({token for row in rows for token in row.prompt})
        self._logprobs: dict[Tokens, Array] = {}
        self._typical: dict[int, float] = {}
        tokenizer, dataset = context.tokenizer, rows.dataset
        self._bos: Tokens = tokenizer.encode("\n")[-1:] if tokenizer.bos is None else (tokenizer.bos,)
        # In a chat, the text starts after the template's header.
        encoder = dataset.encoder(tokenizer, context.architecture)
        is_chat = any(isinstance(item, dict) for item in dataset.as_chat(dataset.rows[0].prompt))
        one, other = (encoder.prompt_ids([{"role": "user", "content": text}]) if is_chat else () for text in "aq")
        self._header = one[: shared_prefix(one, other)] or self._bos

    def openings(self, pairs: Sequence[MinimalPair]) -> list[Splice]:
        return self._rejoined([self._at_start(pair) for pair in pairs], least=1)

    def after_the_cue(self, pairs: Sequence[MinimalPair]) -> list[Splice]:
        """Half of the rewordings start with a few of the row's own tokens, and so may repeat them."""
        cuts = []
        for cut in map(self._after_cue, pairs):
            length = self._generator.choice([0, self._generator.randint(1, _WRITTEN)])
            cuts.append(replace(cut, text=cut.pair.base.prompt[cut.start : cut.start + length]))
        return self._rejoined(cuts, least=1)

    def decoys(self, pairs: Sequence[MinimalPair], is_before: bool) -> list[Splice]:
        """Put in a cue with the counterfactual's answer, and let the model write on from there.

        The words that lead up to it are the model's or, as often, a row's: before the cue those that the decoy has
        before it in its own row, and after the cue those that follow in this one.
        """
        cuts = []
        by_model: dict[Splice, Tokens] = {}
        by_row: dict[Splice, Tokens] = {}
        for pair in pairs:
            # Another row's cue reads more naturally than a second form of the same word.
            donor = self._generator.choice([other for other in pairs if other.said_instead == pair.said_instead])
            lead, decoy = donor.counterfactual[self._start(donor.base.prompt) : donor.cue[0]], self._decoy(donor)
            cut = self._at_start(pair) if is_before else self._after_cue(pair)
            is_by_model = self._generator.random() < _HALF or (is_before and len(lead) > _WRITTEN)
            if decoy and is_before and not is_by_model:
                cuts.append(replace(cut, text=lead + decoy))
            elif decoy:
                spaced = () if lead else tokens_of(f" {self._context.tokenizer.decode(decoy).strip()}", self._context)
                (by_model if is_by_model else by_row)[cut] = spaced[:_MAX_DECOY] or decoy
        leads = self._written(list(by_model), [decoy[:1] for decoy in by_model.values()])
        leads += self._following(list(by_row), [decoy[0] for decoy in by_row.values()])
        for (cut, decoy), (text, scores) in zip((by_model | by_row).items(), leads, strict=True):
            length = int(is_before + scores[int(is_before) :, 0].argmax())
            cuts.append(replace(cut, text=text[:length] + decoy, imposed=range(length, length + 1)))
        return self._rejoined(cuts, least=0)

    def one_more_word(self, pairs: Sequence[MinimalPair]) -> list[Splice]:
        """Insert one token. A model without a tokenizer gets one from another row."""
        drawn = [(pair, self._generator.choice(gaps)) for pair in pairs if (gaps := self._gaps(pair))]
        cuts = [Splice(pair, gap, gap) for pair, gap in drawn]
        if self._context.tokenizer.has_text:
            words = [text for text, _ in self._written(cuts, [(0,)] * len(cuts), 1)]
        else:
            words = [(self._generator.choice(self._tokens),) for _ in cuts]
        splices = (replace(cut, text=word) for cut, word in zip(cuts, words, strict=True))
        return [
            each
            for each in splices
            if self._editor.shape(each.text[0]) in ("", " word") and each.text[0] not in each.pair.base.prompt
        ]

    def placements(self, pair: MinimalPair, word: Tokens) -> list[Splice]:
        """List the ways to put a word into a row: between two words, at the end, or for a token of its shape."""
        prompt, shape = pair.base.prompt, self._editor.shape
        spans = [(gap, gap) for gap in (*self._gaps(pair), len(prompt))]
        spans += [(at, at + 1) for at in range(self._start(prompt), len(prompt)) if shape(prompt[at]) == shape(word[0])]
        return [Splice(pair, start, stop, word, range(1)) for start, stop in spans if start]

    def likely_placements(self, options: Sequence[Sequence[Splice]]) -> list[Splice]:
        """Draw one of each row's placements of a word, by the model's probability for the word there."""
        entries = [(row, each.start - 1, each.text[0]) for row, of_row in enumerate(options) for each in of_row]
        weights = np.ones(len(entries))
        if entries and self._context.tokenizer.has_text:
            plan = Plan([of_row[0].pair.base.prompt for of_row in options], [Scores(*np.array(entries).T)])
            weights = np.exp(self._context.run(plan, "placing a word")[0][0] / 2)
        by_row = np.split(weights, np.cumsum(list(map(len, options)), dtype=int))[:-1]
        return [self._generator.choices(*each)[0] for each in zip(options, map(list, by_row), strict=True)]

    def applied(self, splice: Splice, prompt: Tokens) -> Tokens:
        """Make a splice in the row's prompt, or in its counterfactual."""
        is_after_cue = splice.start > min(splice.pair.cue)
        shift = len(prompt) - len(splice.pair.base.prompt) if is_after_cue else 0
        rest = prompt[splice.stop + shift :]
        if splice.spelling:
            word = splice.spelling(self._context.tokenizer.piece(rest[0]))
            rest = (tokens_of(word, self._context) or rest[:1]) + rest[1:]
        return prompt[: splice.start + shift] + splice.text + rest

    def are_natural(self, splices: Sequence[Splice]) -> list[bool]:
        """The rest of the prompt must stay about as likely, and an imposed token be likelier there than on average."""
        if not self._context.tokenizer.has_text:
            return [True] * len(splices)
        reworded = token_logprobs(self._context, [self.applied(each, each.pair.base.prompt) for each in splices])
        new = sorted({each.text[index] for each in splices for index in each.imposed} - self._typical.keys())
        self._typical.update(zip(new, typical_logprobs(self._context, new), strict=True))
        found = []
        for splice, before, after in zip(splices, self._before(splices), reworded, strict=True):
            rest = after[splice.start + len(splice.text) :].sum() - before[splice.stop : -1].sum()
            is_plausible = all(
                after[splice.start + index] >= self._typical[splice.text[index]] for index in splice.imposed
            )
            found.append(bool(rest >= -MAX_CONTEXT_LOSS) and is_plausible)
        return found

    # Where to cut

    def _start(self, prompt: Tokens) -> int:
        return shared_prefix(prompt, self._header)

    def _at_start(self, pair: MinimalPair) -> Splice:
        start = self._start(pair.base.prompt)
        return Splice(pair, start, start, spelling=str)

    def _after_cue(self, pair: MinimalPair) -> Splice:
        """Cut after the cue, or after a later token that the program reads."""
        later = [index for index in self._read(pair.base) if max(pair.cue) < index < len(pair.base.prompt) - 1]
        start = self._generator.choice([max(pair.cue), *later[-1:]]) + 1
        return Splice(pair, start, start)

    def _gaps(self, pair: MinimalPair) -> list[int]:
        prompt = pair.base.prompt
        is_aligned = len(prompt) == len(pair.counterfactual)
        return [
            index
            for index in range(self._start(prompt) + 1, len(prompt))
            if self._editor.shape(prompt[index])[:1] in ("", " ")
            and (is_aligned or not min(pair.cue) < index <= max(pair.cue))
        ]

    def _decoy(self, pair: MinimalPair) -> Tokens:
        """Return the tokens that the counterfactual has in place of the cue's first stretch."""
        prompt, other = pair.base.prompt, pair.counterfactual
        stretch = next((length for length, at in enumerate(pair.cue) if at != pair.cue[0] + length), len(pair.cue))
        decoy = other[pair.cue[0] : max(pair.cue[0], pair.cue[0] + stretch + len(other) - len(prompt))]
        return decoy if len(decoy) <= _MAX_DECOY else ()

    # How to resume

    def _resumptions(self, cut: Splice) -> list[Splice]:
        """An opening leads into the whole prompt. Later, tokens may be skipped up to the next that must stay."""
        if cut.spelling:
            return [replace(cut, spelling=spelling) for spelling in _OPENING_SPELLINGS]
        base = cut.pair.base
        last = min((index for index in self._read(base) if index >= cut.start), default=len(base.prompt))
        return [replace(cut, stop=stop) for stop in range(cut.start, min(last, cut.start + _MAX_SKIPPED) + 1)]

    def _rejoined(self, cuts: Sequence[Splice], least: int) -> list[Splice]:
        """Let the model write `least` tokens or more, and draw a way to resume that is about as likely as before."""
        options = list(map(self._resumptions, cuts))
        following = [
            tuple(
                (self.applied(each, each.pair.base.prompt) + each.pair.said)[each.start + len(each.text)]
                for each in of_cut
            )
            for of_cut in options
        ]
        splices = []
        for of_cut, (text, scores), before in zip(
            options, self._written(cuts, following), self._before(cuts), strict=True
        ):
            gains = scores - before[[each.stop for each in of_cut]]
            # A short text is easier to resume from, but tests less, so it is drawn less often.
            by_length = (np.arange(len(gains)) + 1 - least)[:, None]
            weights = np.exp(gains.clip(max=0)) * (gains >= -MAX_CONTEXT_LOSS) * by_length
            if weights.any():
                (drawn,) = self._generator.choices(range(weights.size), weights.ravel().tolist())
                length, option = divmod(drawn, len(of_cut))
                splices.append(replace(of_cut[option], text=of_cut[option].text + text[:length]))
        return splices

    def _written(
        self, cuts: Sequence[Splice], watched: Sequence[Tokens], count: int = _WRITTEN + 1
    ) -> list[tuple[Tokens, Array]]:
        prefixes = [(cut.pair.base.prompt[: cut.start] or self._bos) + cut.text for cut in cuts]
        return sample(self._context, prefixes, count, self._generator, watched)

    def _following(self, cuts: Sequence[Splice], watched: Sequence[int]) -> list[tuple[Tokens, Array]]:
        """Return what `_written` does, with the row's own next tokens in place of a sample."""
        prompts = [cut.pair.base.prompt[: cut.start + _WRITTEN] for cut in cuts]
        entries = [
            (row, position, token)
            for row, (cut, token) in enumerate(zip(cuts, watched, strict=True))
            for position in range(cut.start - 1, len(prompts[row]))
        ]
        if not entries:
            return []
        rows, positions, tokens = np.array(entries).T
        ((scores,),) = self._context.run(Plan(prompts, [Scores(rows, positions, tokens)]), "placing a decoy")
        return [(prompts[row][cut.start :], scores[rows == row, None]) for row, cut in enumerate(cuts)]

    def _before(self, splices: Sequence[Splice]) -> list[Array]:
        """Return the log-probability of each token of each splice's row, and then that of the model's output."""
        texts = [each.pair.base.prompt + each.pair.said[:1] for each in splices]
        new = list(dict.fromkeys(text for text in texts if text not in self._logprobs))
        # A first token has no probability of its own, so it gets the one that it has at the start of a text.
        firsts = token_logprobs(self._context, [(*self._bos, text[0]) for text in new])
        for text, first, logprobs in zip(new, firsts, token_logprobs(self._context, new), strict=True):
            self._logprobs[text] = np.append(0 if text[:1] == self._bos else first[-1], logprobs[1:])
        return [self._logprobs[text] for text in texts]
