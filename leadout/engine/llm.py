"""The whole engine in the caller's process, without Ray."""

from collections.abc import Mapping, Sequence
from functools import cache
from os import PathLike, fspath
from typing import Any, cast

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

from leadout.engine.completion import Completion, complete
from leadout.engine.config import EngineSettings, SpeculativeSettings, with_checkpoint_defaults
from leadout.engine.engine import Engine
from leadout.engine.input_processor import InputProcessor
from leadout.engine.reply import Reply
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.sampling_params import SamplingParams
from leadout.errors import InvalidRequestError, StartupError
from leadout.kernels.backends import default_device
from leadout.policy.admission import Arrival, Forecast, PolicyName
from leadout.text.chat import ChatPrompt, chat_prompt

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """`settings` and `speculative_config` take the same keys as `args` in a config file."""

    def __init__(
        self,
        model: str | PathLike[str],
        *,
        speculative_config: Mapping[str, Any] | None = None,
        policy: PolicyName | None = None,
        **settings: Any,
    ) -> None:
        try:
            speculative = (
                SpeculativeSettings(**with_checkpoint_defaults(speculative_config))
                if speculative_config
                else None
            )
            checked = EngineSettings(fspath(model), speculative_config=speculative, **settings)
        except TypeError as error:
            raise StartupError(f"A setting has an unknown name or the wrong type: {error}") from error
        self._policy = checked.policy(policy)
        self._resolved = ResolvedConfig.resolve(checked.for_device(default_device().type))
        self._tokenizer = self._resolved.target.tokenizer()
        self._intake = InputProcessor(self._resolved.limits, matchers := self._resolved.matchers())
        self._engine = Engine.load(self._resolved, matchers=matchers)

    def generate(
        self, prompts: str | Sequence[Prompt], sampling_params: Params = None, *, progress: bool = True
    ) -> list[Completion]:
        """Completes each prompt, given as text or as token ids, in one batch."""
        prompts = [prompts] if isinstance(prompts, str) else prompts
        if not all(isinstance(prompt, Sequence) for prompt in prompts):
            raise InvalidRequestError("Each prompt must be a string or a list of token ids.", "prompt")
        encoded = [self._tokenizer.encode(each) if isinstance(each, str) else each for each in prompts]
        return self._complete(encoded, sampling_params, progress)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        progress: bool = True,
    ) -> list[Completion]:
        """Answers a conversation in OpenAI's format, or each of a list of them, in one batch."""
        many = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        prompts = [
            chat_prompt(
                self._tokenizer,
                conversation,
                tools=tools,
                tool_choice=tool_choice,
                parallel_tool_calls=parallel_tool_calls,
                chat_template_kwargs=chat_template_kwargs,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
            )
            for conversation in cast(Sequence[Conversation], messages if many else [messages])
        ]
        return self._complete(prompts, sampling_params, progress)

    def _complete(
        self, prompts: Sequence[Sequence[int] | ChatPrompt], params: Params, progress: bool
    ) -> list[Completion]:
        each = params if isinstance(params, Sequence) else [params or SamplingParams()] * len(prompts)
        if len(each) != len(prompts):
            raise InvalidRequestError(f"There are {len(prompts)} prompts but {len(each)} SamplingParams.")
        depth, forecast = sum(params.n for params in each), self._engine.forecast()
        groups = [self._admit(*pair, depth, forecast) for pair in zip(prompts, each, strict=True)]
        errors = self._run({reply.request.id: reply for replies in groups for reply in replies}, progress)
        spell = cache(lambda token: self._tokenizer.token_bytes(token).decode(errors="replace"))
        return [complete(replies, errors, spell) for replies in groups]

    def _admit(
        self,
        prompt: Sequence[int] | ChatPrompt,
        params: SamplingParams,
        depth: int,
        forecast: Forecast | None,
    ) -> list[Reply]:
        replies = []
        for request in self._intake.requests(prompt, params):
            arrival = Arrival(depth, len(request.prompt), request.max_tokens, params.block_size, forecast)
            decided = request.decided(self._policy.decide(arrival))
            parser = prompt.parser() if isinstance(prompt, ChatPrompt) else None
            replies.append(Reply(decided, params, self._tokenizer, self._resolved.method, parser))
        return replies

    def _run(self, replies: Mapping[str, Reply], show_progress: bool) -> dict[str, str]:
        """Returns the errors of those that failed, which do not stop the others."""
        errors = {}
        columns = (
            *Progress.get_default_columns(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[tokens]} tokens"),
        )
        try:
            for reply in replies.values():
                self._engine.add(reply.request)
            with Progress(*columns, console=Console(stderr=True), disable=not show_progress) as bar:
                task, tokens = bar.add_task("Generating", total=len(replies), tokens=0), 0
                while self._engine.scheduler.depth:
                    for request_id, step in self._engine.step().items():
                        if step.error:
                            errors[request_id] = step.error
                        else:
                            replies[request_id].add(step)
                        if finished := bool(step.error or replies[request_id].finish_reason):
                            self._engine.remove(request_id)
                        tokens += len(step.tokens)
                        bar.update(task, advance=finished, tokens=tokens)
        finally:  # so that the engine is usable after Ctrl-C
            for request_id in replies:
                self._engine.remove(request_id)
        return errors
