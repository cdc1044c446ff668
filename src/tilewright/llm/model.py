"""`LanguageModel`."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.backends import choose_build
from tilewright.driver.model_format import read_model
from tilewright.errors import ArgumentError, printable
from tilewright.hardware import thread_count
from tilewright.kernels.panels import WEIGHT_TYPES
from tilewright.llm.cache import Cache, Limits
from tilewright.llm.checkpoints import open_checkpoint
from tilewright.llm.programs import Source
from tilewright.llm.sampling import Options, is_whole
from tilewright.llm.text import TextFiles, TextStream
from tilewright.llm.weights import find_weights
from tilewright.placement.errors import ModelError
from tilewright.runtime.model import Model
from tilewright.store import archive

FORMAT_VERSION = 1
"""Of what an exported file says about a language model, beside its program."""
_MOST_SLOTS, _MOST_SEQUENCES = 1 << 24, 16
# A call cannot be interrupted, so a chunk of a prompt is kept to about this many multiplications a thread.
_CHUNK_WORK, _LEAST_CHUNK, _MOST_CHUNK = 1 << 36, 32, 256


def _from_checkpoint(source: Any, stored: str | None, context: int) -> tuple[Model, Limits, TextFiles]:
    checkpoint = open_checkpoint(source)
    model, weights = checkpoint.architecture, find_weights(checkpoint, stored)
    types = {weight.stored for weight in weights if weight.stored}
    is_exact = stored in (None, "float32") and types <= checkpoint.exact_types
    made = Source(checkpoint.source, model, weights, context, "float32" if is_exact else "float16")
    made.check_memory()
    sizes = ((weight.shape[0] * weight.shape[1], "_exps" in weight.name) for weight in weights if weight.stored)
    work = sum(size * model.active_experts // model.experts if is_routed else size for size, is_routed in sizes)
    chunk = min(max(1 << max(_CHUNK_WORK * thread_count() // work, 1).bit_length() - 1, _LEAST_CHUNK), _MOST_CHUNK)
    limits = Limits(model.vocabulary, min(context, model.positions or context), context, model.window, chunk)
    return made.load(), limits, checkpoint.text


def _from_export(path: Path, context: int) -> tuple[Model, Limits, TextFiles]:
    contents = archive.read(path)
    if (described := contents.manifest.get("language")) is None:
        raise ModelError(f"{path} does not hold a language model", hint="Open it with tw.load.")
    if described["version"] != FORMAT_VERSION:
        problem = (
            f"{path} has a language model of format {described['version']}, and this Tilewright reads {FORMAT_VERSION}"
        )
        raise ModelError(problem, hint="Export it again.")
    limits, tokenizer = Limits(**described["limits"]), described["tokenizer"]
    text = TextFiles(tokenizer and (lambda: tokenizer), described["template"], described["ends"], described["specials"])
    model = read_model(path.name, contents, *choose_build(path, contents))
    return model, limits._replace(context=min(limits.context, context), slots=min(limits.slots, context)), text


def _is_single(prompt: Any) -> bool:
    return not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list))


def _as_lists(prompt: Any) -> Any:
    if isinstance(prompt, list | tuple | range):
        return list(map(_as_lists, prompt))
    return prompt.tolist() if hasattr(prompt, "tolist") else prompt


class _Sequence:
    """A prompt, and what has been generated after it."""

    def __init__(self, tokens: list[int], gives_text: bool, options: Options, text: TextFiles, context: int) -> None:
        self.tokens, self.gives_text, self.options = tokens, gives_text, options
        self.end = min(len(tokens) + options.max_new_tokens, context + 1)
        self.ends = () if options.ignore_eos else text.ends
        self.random = np.random.default_rng(options.seed) if options.temperature else None
        self.stream = TextStream(text, tokens, options.stops) if gives_text or options.stops else None
        self.is_done = len(tokens) == self.end

    def advance(self, logits: NDArray[Any]) -> list[Any]:
        """Choose a token, and give what there is to show for it."""
        try:
            self.tokens.append(token := self.options.choose(logits, self.random))
        except FloatingPointError:
            raise ModelError("the model's logits are not finite", hint="Its weights may be damaged.") from None
        self.is_done, text = token in self.ends or len(self.tokens) == self.end, ""
        if self.stream:
            text = self.stream.add([] if token in self.ends else [token], is_last=self.is_done)
            self.is_done |= self.stream.is_stopped
        return [text] * bool(text) if self.gives_text else [token]

    def joined(self, pieces: list[Any]) -> str | list[int]:
        return "".join(pieces) if self.gives_text else pieces


class LanguageModel:
    """A decoder, compiled for this CPU, from a Hugging Face name or folder, a GGUF file or an exported `.twk`.

    weights: "bfloat16", "float16", "int8", "q8_0" or "q4_0", to store floats smaller. By default they stay as they are.
    context: the most tokens that the cache holds.
    """

    def __init__(self, source: str | os.PathLike[str], *, weights: object = None, context: int = 4096) -> None:
        stored = None if weights is None else str(weights).removeprefix("torch.").lower()
        if not isinstance(source, str | os.PathLike) or source == "":
            raise ArgumentError(f"expected a path or a Hugging Face name, got {source!r:.60}")
        if stored not in (None, "float32", *WEIGHT_TYPES):
            raise ArgumentError(f"weights={weights!r:.40} is not supported; expected {', '.join(WEIGHT_TYPES)} or None")
        if not is_whole(context) or not 1 <= context <= _MOST_SLOTS:
            raise ArgumentError(f"context must be a whole number from 1 to {_MOST_SLOTS:,}, got {context!r:.40}")
        if (path := Path(source).expanduser()).suffix != ".twk":
            model, self._limits, self._text = _from_checkpoint(source, stored, int(context))
        elif stored:
            raise ArgumentError(f"{path} keeps the weights that it was exported with", hint="Leave out `weights`.")
        else:
            model, self._limits, self._text = _from_export(path, int(context))
        self._cache, self._lock = Cache(model, self._limits), threading.Lock()

    def _exported(self) -> tuple[Model, dict[str, Any]]:
        """For `export`: the program, and what the file says beside it."""
        text = self._text
        try:
            tokenizer = text.tokenizer and text.tokenizer()
        except ModelError:
            tokenizer = None
        described = {"tokenizer": tokenizer, "template": text.template, "ends": text.ends, "specials": text.specials}
        return self._cache.model, {
            "language": {"version": FORMAT_VERSION, "limits": self._limits._asdict(), **described}
        }

    def _checked(self, tokens: Any) -> list[int]:
        vocabulary, context = self._limits[:2]
        if not isinstance(tokens, list):
            raise ArgumentError(f"expected text, chat messages or a list of token ids, got {tokens!r:.60}")
        if len(tokens) > context:
            raise ArgumentError(f"the prompt has {len(tokens):,} tokens, and the context holds {context:,}")
        for at, token in enumerate(tokens):
            if type(token) is not int or not 0 <= token < vocabulary:
                raise ArgumentError(
                    f"token {token!r:.40} at position {at} is not in the vocabulary of {vocabulary:,} ids"
                )
        return tokens

    def _sequence(self, prompt: Any, options: Options) -> _Sequence:
        is_chat = isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], Mapping)
        is_text = is_chat or isinstance(prompt, str)
        if not (tokens := self._checked(self._text.encode(prompt) if is_text else prompt)):
            raise ArgumentError("the prompt is empty")
        return _Sequence(tokens, is_text, options, self._text, self._limits.context)

    def _pieces(self, sequence: _Sequence) -> Iterator[Any]:
        # Each step finds the sequence in the cache again, so other calls may come between two steps.
        while not sequence.is_done:
            with self._lock:
                logits = self._cache.after(sequence.tokens)
            yield from sequence.advance(logits)

    def _together(self, sequences: Sequence[_Sequence]) -> list[str | list[int]]:
        """As many as the cache has room for decode at once. When they have all finished, the next ones start."""
        pieces: dict[_Sequence, list[Any]] = {each: [] for each in sequences}
        waiting = [each for each in reversed(sequences) if not each.is_done]
        with self._lock:
            while waiting:
                starts, free = dict[_Sequence, int](), 0
                while waiting and len(starts) < _MOST_SEQUENCES and free + waiting[-1].end - 1 <= self._limits.slots:
                    each = waiting.pop()
                    starts[each], free = free, free + each.end - 1
                    pieces[each] += each.advance(self._cache.after(each.tokens, starts[each]))
                while starts := {each: start for each, start in starts.items() if not each.is_done}:
                    rows = self._cache.step([each.tokens for each in starts], list(starts.values()))
                    for each, logits in zip(starts, rows, strict=True):
                        pieces[each] += each.advance(logits)
        return [each.joined(pieces[each]) for each in sequences]

    def generate(
        self,
        prompt: Any,
        *,
        max_new_tokens: int = 128,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        ignore_eos: bool = False,
    ) -> Any:
        """What follows a prompt. Text or chat messages give text, and token ids give the new ids.

        A list of prompts decodes as a batch, and gives a list. At a temperature of 0 each token is the likeliest.
        It ends at the model's end token, at a `stop` string, after `max_new_tokens` or when the context is full.
        """
        options, prompt = Options(max_new_tokens, temperature, top_k, top_p, seed, stop, ignore_eos), _as_lists(prompt)
        if not _is_single(prompt):
            return self._together([self._sequence(each, options) for each in prompt])
        sequence = self._sequence(prompt, options)
        return sequence.joined(list(self._pieces(sequence)))

    def stream(
        self,
        prompt: Any,
        *,
        max_new_tokens: int = 128,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        ignore_eos: bool = False,
    ) -> Iterator[Any]:
        """As `generate` for one prompt, piece by piece: whole characters, or one id at a time."""
        options, prompt = Options(max_new_tokens, temperature, top_k, top_p, seed, stop, ignore_eos), _as_lists(prompt)
        if not _is_single(prompt):
            raise ArgumentError("stream takes one prompt", hint="Give a list of prompts to generate.")
        return self._pieces(self._sequence(prompt, options))

    def logits(self, token_ids: Any) -> NDArray[np.float32]:
        """The logits that follow each token, as float32 [tokens, vocabulary]."""
        if not isinstance(tokens := _as_lists(token_ids), list):
            raise ArgumentError(f"expected a list of token ids, got {token_ids!r:.60}")
        self._checked(tokens)
        with self._lock:
            return self._cache.after_each(tokens)

    def __repr__(self) -> str:
        return printable(f"<LanguageModel {self._cache.model._name}, context {self._limits.context}>")
