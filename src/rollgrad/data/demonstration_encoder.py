"""Turns a demonstration into trajectories. Each reply follows the ids that the model would be prompted with."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from rollgrad.data.chat_template import ChatTemplate
from rollgrad.data.demonstrations import is_trained
from rollgrad.data.detokenizer import Detokenizer
from rollgrad.data.image_encoder import ImageEncoder
from rollgrad.data.messages import RowError, image_count, message_text
from rollgrad.data.prompt_encoder import Columns, PromptEncoder, continuation_ids, most_tokens
from rollgrad.data.rows import Rows
from rollgrad.data.template_options import function_of
from rollgrad.data.turn_format import THINK, TurnFormat
from rollgrad.errors import UserError, brief
from rollgrad.records import Image, Message, PromptImages, Trajectory


@dataclass(frozen=True)
class _Turn:
    context: str  # all that the model has read
    context_ids: tuple[int, ...]
    images: PromptImages | None
    reply_ids: tuple[int, ...]  # with the token that ends it


class DemonstrationEncoder:
    """`key` names the data, for errors, and `index` is a row's."""

    def __init__(
        self, rows: Rows, template: ChatTemplate, prompts: PromptEncoder, images: ImageEncoder | None, key: str
    ) -> None:
        self._rows, self._template, self._prompts, self._images, self._key = rows, template, prompts, images, key
        self._tokenizer, self._detokenize = template.tokenizer, Detokenizer(template.tokenizer)

    def encode(self, index: int) -> tuple[Trajectory, ...]:
        """One trajectory, and one more branch wherever the template rewrites the chat, as by dropping thoughts."""
        try:
            turns = list(self._turns(index))
        except RowError as error:
            raise UserError(f"{self._key} {self._rows.where(index)}: {error}") from None
        # The first turn of each, and the ids and mask after its context.
        branches: list[tuple[_Turn, list[int], list[bool]]] = []
        for turn in turns:
            first, ids, mask = branches[-1] if branches else (None, [], [])
            seen = (*first.context_ids, *ids) if first else ()
            if not first or _files(first) != _files(turn) or turn.context_ids[: len(seen)] != seen:
                branches.append((turn, ids := [], mask := []))
                seen = turn.context_ids
            ids += [*turn.context_ids[len(seen) :], *turn.reply_ids]
            mask += [False] * (len(turn.context_ids) - len(seen)) + [True] * len(turn.reply_ids)
        return tuple(
            Trajectory(
                0,
                first.context_ids,
                tuple(ids),
                action_mask=None if all(mask) else tuple(mask),
                prompt=first.context,
                completion=self._detokenize.continuation(ids),
                images=first.images,
                episode_id=0 if len(branches) > 1 else None,
            )
            for first, ids, mask in branches
        )

    def lengths(self, limit: int | None) -> Iterator[tuple[int, int]]:
        """The index and length of each row that may be over the limit. One of each shape tries the template."""
        longest: dict[int, int] = {}  # by the hash of a shape: no fewer tokens than the template adds to it
        for index in range(len(self._rows)):
            if (demonstration := self._rows.demonstration(index)) is None:
                continue
            prompt, columns, images = self._rows.with_images(index)
            parts = prompt, demonstration.completion
            messages = [message for part in parts if not isinstance(part, str) for message in part]
            fields = [(m["role"], *m, len(m.get("tool_calls") or ())) for m in messages]
            shape = hash((*fields, repr(self._prompts.option_cells(columns))))
            # Twice the bytes leaves room for a template that escapes them.
            fits = shape in longest and (limit is None or longest[shape] + 2 * most_tokens(repr(parts)) <= limit)
            if not fits or (images and limit is not None):
                length = max(branch.length for branch in self.encode(index))
                longest.setdefault(shape, length)
                yield index, length

    def _turns(self, index: int) -> Iterator[_Turn]:
        if (demonstration := self._rows.demonstration(index)) is None:
            return
        (prompt, columns, images), completion = self._rows.with_images(index), demonstration.completion
        if isinstance(completion, str) or isinstance(prompt, str):
            assert isinstance(completion, str)
            end = self._eos if isinstance(prompt, str) else self._end_of({})
            context = self._prompts.render(index, prompt, columns)
            yield self._turn(index, context, images, completion.removesuffix(end) + end)
            return
        chat = [*prompt, *completion]
        for number in range(1 if demonstration.trains_prompt else len(prompt), len(chat)):
            if is_trained(chat[number]):
                context = self._prompts.render(index, chat[:number], columns, "reply")
                reply = self._reply(index, chat[: number + 1], columns, context)
                yield self._turn(index, context, images[: sum(map(image_count, chat[:number]))], reply)

    def _turn(self, index: int, context: str, images: tuple[Image, ...], reply: str) -> _Turn:
        reply_ids = tuple(continuation_ids(self._tokenizer, reply))
        if self._images:
            self._images.check_text(reply, 0)
        if not images or not self._images:
            return _Turn(context, self._prompts.encode({index: context})[0], None, reply_ids)
        return _Turn(context, *self._images.encode(self._prompts.with_bos(context), images), reply_ids)

    def _reply(self, index: int, chat: list[Message], columns: Columns, context: str) -> str:
        """What the model must write after `context` to say the chat's last message, and to end its turn."""
        message, closed = chat[-1], self._prompts.render(index, chat, columns, "closed")
        # Some templates write a finished chat in another way than the prompt for its last reply.
        written = closed[len(context) :] if closed.startswith(context) else self._format.written(message)
        ends = [*self._format.turn_ends, *self._format.call_ends]
        if found := [written.rindex(end) + len(end) for end in ends if end in written]:
            written = written[: max(found)]
        else:
            written = written.removesuffix(end := self._end_of(message)) + end

        text, opened = message_text(message).strip(), context.rstrip().endswith(THINK[0])
        calls = [function_of(call).get("name") for call in message.get("tool_calls") or () if isinstance(call, dict)]
        if unwritten := [name for name in calls if str(name) not in written]:
            raise RowError(
                f"the chat template does not write the call to {brief(unwritten[0])}. Put it in the message's text."
            )
        if THINK[1] in text and THINK[1] not in written and not calls:  # it strips even the last reply's thought
            written = (text.removeprefix(THINK[0]).lstrip() if opened else text) + self._end_of(message)
        elif opened and THINK[1] not in written:
            written = f"\n{THINK[1]}\n\n{written}"
        self._prompts.check_reply(index, message, written)
        return written

    def _end_of(self, message: Message) -> str:
        return (
            next(iter([*self._format.call_ends * bool(message.get("tool_calls")), *self._format.turn_ends]), "")
            or self._eos
        )

    @cached_property
    def _format(self) -> TurnFormat:
        return TurnFormat(self._template)

    @property
    def _eos(self) -> str:
        if self._tokenizer.eos_token is None:
            raise RowError("the tokenizer has no EOS token to end it with. Set its eos_token.")
        return str(self._tokenizer.eos_token)


def _files(turn: _Turn) -> tuple[Image, ...]:
    return turn.images.images if turn.images else ()
