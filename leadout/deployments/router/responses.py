"""A request's choices as a response of the OpenAI API: whole, or as a stream of events."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from itertools import zip_longest

from leadout.api.bodies import ChatBody, CompletionBody, Generation, Json, StreamOptions
from leadout.api.choices import ChatChoice, TextChoice
from leadout.api.errors import explain
from leadout.deployments.router.exchange import Gain
from leadout.engine.reply import Reply, ReplyDelta
from leadout.errors import LeadoutError
from leadout.text.tokenizer import Tokenizer


class ResponseBuilder:
    def __init__(
        self, body: Generation, name: str, model: str, replies: Sequence[Reply], tokenizer: Tokenizer
    ):
        self.streamed, self._options = bool(body.stream), body.stream_options or StreamOptions()
        self.replies, self._n = replies, body.n or 1
        self._choices: Sequence[ChatChoice | TextChoice]
        if isinstance(body, CompletionBody):
            spell = partial(tokenizer.decode, skip_special_tokens=False)
            echoes = [
                (each if isinstance(each, str) else spell(each)) if body.echo else None for each in body.batch
            ]
            self._choices = [
                TextChoice(each, tokenizer, echoes[i // self._n]) for i, each in enumerate(replies)
            ]
        else:
            self._choices = [ChatChoice(each, tokenizer, self.streamed) for each in replies]
        chat, kind = isinstance(body, ChatBody), "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{name}",
            "object": kind if chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    async def whole(self, gains: AsyncIterator[Mapping[int, Gain]]) -> str:
        def write() -> str:
            # One at a time, since no other thread runs while JSON is being encoded.
            choices = ",".join(
                _json(
                    self._choice(
                        i, choice.write(ReplyDelta(r.text, r.reasoning, r.call_pieces, r.logprobs)), True
                    )
                )
                for i, (choice, r) in enumerate(zip(self._choices, self.replies, strict=True))
            )
            rest = _json(self._head | self._usage() | self._speculation())
            return f'{rest.removesuffix("}")},"choices":[{choices}]}}'

        async for _ in gains:
            pass
        return await _written(write, long=self.replies[0].request.logprobs is not None)

    async def events(self, gains: AsyncIterator[Mapping[int, Gain]]) -> AsyncIterator[str]:
        """The last one before `[DONE]` carries the speculation report."""
        unfinished, openings = len(self._choices), enumerate(choice.opening() for choice in self._choices)
        if opening := "".join(_event(self._chunk(index, each)) for index, each in openings if each):
            yield opening
        echoes_scores = self.replies[0].request.prompt_logprobs is not None
        try:
            async for unread in gains:
                unfinished -= sum(each.finish_reason is not None for each in unread.values())
                if text := await _written(partial(self._events, unread, last=not unfinished), echoes_scores):
                    yield text
        except LeadoutError as error:
            yield f"data: {bytes(explain(error).body).decode()}\n\n"

    def _events(self, unread: Mapping[int, Gain], last: bool) -> str:
        chunks = [*self._chunks(unread)]
        if last:
            if self._options.include_usage:
                chunks.append(self._head | {"choices": []} | self._usage())
            chunks[-1] |= self._speculation()
        return "".join(map(_event, chunks)) + "data: [DONE]\n\n" * last

    def _chunks(self, unread: Mapping[int, Gain]) -> Iterator[Json]:
        for index, gain in unread.items():
            if piece := ReplyDelta.joined(gain.pieces):
                yield self._chunk(index, self._choices[index].write(piece))
            if gain.finish_reason:
                yield self._chunk(index, self._choices[index].ending(), finished=True)

    def _chunk(self, index: int, content: Json, finished: bool = False) -> Json:
        chunk = self._head | {"choices": [self._choice(index, content, finished)]}
        return chunk | self._usage() if self._options.continuous_usage_stats else chunk

    def _choice(self, index: int, content: Json, finished: bool) -> Json:
        reply = self.replies[index]
        reason = "tool_calls" if reply.tool_calls and reply.finish_reason == "stop" else reply.finish_reason
        return {"index": index, **content, "finish_reason": reason if finished else None}

    def _usage(self) -> Json:
        firsts = self.replies[:: self._n]  # a prompt counts once, however many choices it has
        prompt = sum(len(reply.request.prompt) for reply in firsts)
        completion = sum(len(reply.tokens) for reply in self.replies)
        return {
            "usage": {
                "prompt_tokens": prompt,
                "completion_tokens": completion,
                "total_tokens": prompt + completion,
                "prompt_tokens_details": {"cached_tokens": sum(reply.reused for reply in firsts)},
            }
        }

    def _speculation(self) -> Json:
        """The first choice's decision, with the counts of all."""
        total, *others = (asdict(reply.speculation) for reply in self.replies)
        for other in others:
            for name in "steps", "drafted", "accepted", "copied":
                total[name] += other[name]
            for name in "drafted_per_position", "accepted_per_position":
                total[name] = [*map(sum, zip_longest(total[name], other[name], fillvalue=0))]
        return {"speculation": total}


async def _written(write: Callable[[], str], long: bool) -> str:
    """Logprobs can run to millions of entries, which would hold up the other streams."""
    return await asyncio.to_thread(write) if long else write()


def _json(payload: Json) -> str:
    return json.dumps(payload, separators=(",", ":"))


def _event(payload: Json) -> str:
    return f"data: {_json(payload)}\n\n"
