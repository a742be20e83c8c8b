"""Runs the model on reworded prompts, and asks it for words that could replace a given word."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from weakref import WeakKeyDictionary

import numpy as np

from glassbox.backends.protocol import Backend
from glassbox.core.plan import Array, Plan, Scores, Top, Weights
from glassbox.core.tokenizer import Tokens, joined, shared_prefix
from glassbox.data.dataset import Dataset
from glassbox.edits.naturalness import ordinary_text, token_logprobs
from glassbox.edits.unseen_tokens import next_list_items
from glassbox.edits.word_edits import WordSequence, word_shape
from glassbox.execution.context import ExperimentContext
from glassbox.methods.model_output import likeliest_tokens

_TOP_K = 20
_PROPOSALS = 200
_VOCABULARY_STRIP = 8192
_EXPECTED = 100
_OFTEN = 0.15
"""A function word is among the model's likeliest tokens at this share of the positions in ordinary text."""
_FRAGMENT = 2
"""A token this short is often a word fragment, so it may replace only an equally short word."""


@dataclass(frozen=True)
class Reply:
    """The model's response to one prompt."""

    wording: WordSequence
    ids: Tokens
    top: int
    confidence: float
    """The probability of the top token."""
    logprobs: Array
    """Each token's log-probability, with 0 for the first. All are 0 unless the prompt was scored."""

    @property
    def likelihood(self) -> float:
        return float(self.logprobs.sum())


@dataclass
class _Vocabulary:
    """What is cached about one model's vocabulary, independent of any prompt."""

    neighbours: dict[int, list[int]] = field(default_factory=dict)
    function_words: set[str] | None = None


_KNOWN: WeakKeyDictionary[Backend, _Vocabulary] = WeakKeyDictionary()


class WordProber:
    """Tokenizes word sequences the way the dataset does, runs them, and proposes substitute words."""

    def __init__(self, context: ExperimentContext, dataset: Dataset) -> None:
        self.context = context
        self.piece = context.tokenizer.piece
        self.encoder = dataset.encoder(context.tokenizer, context.architecture)
        # A prompt's last tokens can depend on its answer, so each wording is tokenized before the first row's.
        first = next((row for row in dataset.working if dataset.rows[row.row].text_answers), None)
        self._answer = joined(map(self.piece, first.answers[0])) if first else None
        self._known = _KNOWN.setdefault(context.backend, _Vocabulary())

    def ids(self, wording: WordSequence) -> Tokens:
        """Return a prompt's tokens, or none if it cannot be used."""
        return self.encoder.prompt_ids(wording.prompt, self._answer)

    def is_function_word(self, word: str) -> bool:
        """Return whether the model expects a word nearly anywhere in ordinary text, as it does "the" and "of"."""
        if self._known.function_words is None:
            self._known.function_words = self._find_function_words()
        return word.casefold() in self._known.function_words

    def _find_function_words(self) -> set[str]:
        architecture = self.context.architecture
        texts, rows, positions = ordinary_text(self.context)
        read = Top(rows, positions, max(1, min(_EXPECTED, architecture.d_vocab_out // _EXPECTED)))
        (top,) = self.context.run(Plan(texts, [read]), "finding the function words")
        tokens, counts = np.unique(top["token"], return_counts=True)
        pieces = map(self.piece, tokens[counts >= _OFTEN * len(rows)].tolist())
        return {piece.strip().casefold() for piece in pieces if word_shape(piece) in ("name", "word")}

    def span(self, wording: WordSequence, index: int) -> range:
        """Return the tokens of one word."""
        ids, other = (
            self.ids(wording),
            self.ids(wording.with_words({index: "q" if wording.words[index] != "q" else "z"})),
        )
        start = min(shared_prefix(ids, other), len(ids) - 1)
        return range(start, max(start + 1, len(ids) - shared_prefix(ids[::-1], other[::-1])))

    def likeliest(self, ids: Tokens) -> list[int]:
        return list(likeliest_tokens(self.context, [ids], _TOP_K)[0])

    def probabilities(self, prompts: Sequence[Tokens], token: int) -> Array:
        ends = np.array([len(ids) - 1 for ids in prompts])
        read = Scores(np.arange(len(prompts)), ends, np.full(len(prompts), token))
        return np.exp(self.context.run(Plan(prompts, [read]), "trying other words")[0][0])

    def ask(self, wordings: Sequence[WordSequence], weigh: bool = False) -> list[Reply]:
        """Run the prompts that can be tokenized. With `weigh`, also score each of their tokens."""
        usable = [(wording, ids) for wording in wordings if (ids := self.ids(wording))]
        prompts = [ids for _, ids in usable]
        tops = likeliest_tokens(self.context, prompts)
        logprobs = token_logprobs(self.context, prompts) if weigh else [np.zeros(len(ids)) for ids in prompts]
        return [
            Reply(wording, ids, token, float(np.exp(logprob)), of_tokens)
            for (wording, ids), top, of_tokens in zip(usable, tops, logprobs, strict=True)
            for token, logprob in top.items()
        ]

    def substitutes(self, wording: WordSequence, words: Sequence[str]) -> dict[str, list[str]]:
        """Propose substitutes for each word, alternating between embedding neighbours and the
        model's own predictions.
        """
        ids, tokenizer = self.ids(wording), self.context.tokenizer
        starts = np.array([self.span(wording, wording.words.index(word)).start for word in words])
        count = min(_PROPOSALS, self.context.architecture.d_vocab_out)
        (expected,) = self.context.run(Plan([ids], [Top(0 * starts, (starts - 1).clip(0), count)]), "proposing words")
        spelled = {word: tokenizer.encode(f"a {word}")[len(tokenizer.encode("a")) :] for word in words}
        self._find_neighbours([tokens[0] for tokens in spelled.values() if len(tokens) == 1])

        substitutes = {}
        for word, start, tokens in zip(words, starts, expected["token"][0].tolist(), strict=True):
            alike = self._known.neighbours.get(spelled[word][0], []) if len(spelled[word]) == 1 else []
            if not start:  # Nothing comes before the first word, so the model goes on from a list of it.
                tokens = next_list_items(self.context, spelled[word][-1:])[:_PROPOSALS]
            in_turn = zip_longest(self.like(word, alike, wording), self.like(word, tokens, wording))
            substitutes[word] = list(dict.fromkeys(other for pair in in_turn for other in pair if other))
        return substitutes

    def more_like(self, words: Sequence[str], wording: WordSequence) -> list[str]:
        """Propose words by asking the model to continue a list of these."""
        tokens = [self.context.tokenizer.encode(f"a {word}")[-1] for word in words]
        return self.like(words[0], next_list_items(self.context, tokens)[: 5 * _PROPOSALS], wording)

    def like(self, word: str, tokens: Sequence[int], wording: WordSequence) -> list[str]:
        """Keep the tokens that are whole words of the same shape and class as `word`, and not already in the prompt."""
        taken = {other.casefold() for other in wording.words}
        pieces = (self.piece(token) for token in tokens if token < self.context.architecture.d_vocab)
        words = (piece.strip() for piece in pieces if piece.startswith(" ") or word_shape(piece) == "number")
        alike = (
            other
            for other in words
            if word_shape(other) == (word_shape(word) or "word")
            and self.is_function_word(other) == self.is_function_word(word)
            and (other.isdecimal() or len(other) > _FRAGMENT or len(word) <= _FRAGMENT or self.is_function_word(other))
        )
        return list(dict.fromkeys(other for other in alike if other.casefold() not in taken))

    def _find_neighbours(self, tokens: Sequence[int]) -> None:
        """Cache each token's nearest neighbours by the cosine of their embeddings, if the backend
        exposes its weights.
        """
        tokens = [token for token in tokens if token not in self._known.neighbours]
        if not tokens or "weights" not in self.context.backend.offers:
            return
        size = self.context.architecture.d_vocab
        strips = -(-size // _VOCABULARY_STRIP)
        cosines = np.zeros((len(tokens), size), np.float32)
        for strip in range(strips):  # Each is spread over the whole vocabulary, so that all have about one mean.
            vectors = self.context.backend.weights(Weights("embedding", tokens=(*tokens, *range(strip, size, strips))))
            vectors = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)
            cosines[:, strip::strips] = vectors[: len(tokens)] @ vectors[len(tokens) :].T
        nearest = np.argsort(-cosines, kind="stable")[:, :_PROPOSALS]
        self._known.neighbours.update(zip(tokens, nearest.tolist(), strict=True))
