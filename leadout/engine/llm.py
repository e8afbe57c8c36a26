"""The whole engine in the caller's process, without Ray."""

from collections.abc import Mapping, Sequence
from functools import cache
from os import PathLike, fspath
from typing import Any, cast

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

from leadout.engine.completion import Completion, build_completion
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
    """A model loaded for offline inference.

    `settings` and `speculative_config` take the same keys as `args` in a config file.
    """

    def __init__(
        self,
        model: str | PathLike[str],
        *,
        speculative_config: Mapping[str, Any] | None = None,
        policy: PolicyName | None = None,
        **settings: Any,
    ) -> None:
        if speculative_config and speculative_config.get("learn"):
            raise StartupError("speculative_config.learn needs a server. Give a version's folder as `model`.")
        try:
            speculative = None
            if speculative_config:
                speculative = SpeculativeSettings(**with_checkpoint_defaults(speculative_config))
            checked = EngineSettings(fspath(model), speculative_config=speculative, **settings)
        except TypeError as error:
            raise StartupError(f"A setting has an unknown name or the wrong type: {error}") from error
        self._policy = checked.policy(policy)
        self._resolved = ResolvedConfig.resolve(checked.for_device(default_device().type))
        self._tokenizer = self._resolved.target.tokenizer()
        matchers = self._resolved.matchers()
        self._input_processor = InputProcessor(self._resolved.limits, matchers, self._tokenizer)
        self._engine = Engine.load(self._resolved, matchers=matchers)

    def generate(
        self, prompts: str | Sequence[Prompt], sampling_params: Params = None, *, progress: bool = True
    ) -> list[Completion]:
        """Completes each prompt, given as text or as token ids, in one batch."""
        if isinstance(prompts, str):
            prompts = [prompts]
        if not all(isinstance(prompt, Sequence) for prompt in prompts):
            raise InvalidRequestError("Each prompt must be a string or a list of token ids.", "prompt")
        return self._complete(prompts, sampling_params, progress)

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
            for conversation in _as_batch(messages)
        ]
        return self._complete(prompts, sampling_params, progress)

    def _complete(
        self, prompts: Sequence[Prompt | ChatPrompt], sampling_params: Params, progress: bool
    ) -> list[Completion]:
        all_params = _params_for_each_prompt(sampling_params, len(prompts))
        depth = sum(params.n for params in all_params)
        forecast = self._engine.forecast()
        groups = []
        for prompt, params in zip(prompts, all_params, strict=True):
            groups.append(self._build_replies(prompt, params, depth, forecast))

        errors = self._run({reply.request.id: reply for replies in groups for reply in replies}, progress)

        decode_token = cache(self._decode_token)
        completions = []
        for prompt, replies in zip(prompts, groups, strict=True):
            completions.append(build_completion(self._prompt_text(prompt), replies, errors, decode_token))
        return completions

    def _build_replies(
        self, prompt: Prompt | ChatPrompt, params: SamplingParams, depth: int, forecast: Forecast | None
    ) -> list[Reply]:
        """Build an empty reply for each choice of a prompt, with the policy's decision on its request.

        `depth` is the queue depth that the policy decides by: the number of choices in the whole batch.
        """
        tokenized = self._tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        replies = []
        for request in self._input_processor.requests(tokenized, params):
            arrival = Arrival(depth, len(request.prompt), request.max_tokens, params.block_size, forecast)
            decision = self._policy.decide(arrival)
            request = request.with_decision(decision)
            parser = prompt.parser() if isinstance(prompt, ChatPrompt) else None
            replies.append(Reply(request, params, self._tokenizer, self._resolved.method, parser))
        return replies

    def _prompt_text(self, prompt: Prompt | ChatPrompt) -> str | None:
        if isinstance(prompt, ChatPrompt):
            return self._tokenizer.decode(prompt.tokens, skip_special_tokens=False)
        return prompt if isinstance(prompt, str) else None

    def _decode_token(self, token: int) -> str:
        return self._tokenizer.token_bytes(token).decode(errors="replace")

    def _run(self, replies: Mapping[str, Reply], show_progress: bool) -> dict[str, str]:
        """Step the engine until every reply has ended. Returns the errors of any that failed, by id."""
        errors = {}
        num_tokens = 0
        try:
            for reply in replies.values():
                self._engine.add(reply.request)
            with _progress_bar(show_progress) as bar:
                task = bar.add_task("Generating", total=len(replies), tokens=0)
                while self._engine.scheduler.depth:
                    for request_id, output in self._engine.step().items():
                        if output.error:
                            errors[request_id] = output.error
                        else:
                            replies[request_id].add(output)
                        if output.error or replies[request_id].finish_reason:
                            self._engine.remove(request_id)
                            bar.advance(task)
                        num_tokens += len(output.tokens)
                    bar.update(task, tokens=num_tokens)
        finally:  # so that the engine is usable after Ctrl-C
            for request_id in replies:
                self._engine.remove(request_id)
        return errors


def _as_batch(messages: Conversation | Sequence[Conversation]) -> Sequence[Conversation]:
    if isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple):
        return cast(Sequence[Conversation], messages)
    return [cast(Conversation, messages)]


def _params_for_each_prompt(params: Params, num_prompts: int) -> Sequence[SamplingParams]:
    if not isinstance(params, Sequence):
        return [params or SamplingParams()] * num_prompts
    if len(params) != num_prompts:
        raise InvalidRequestError(f"There are {num_prompts} prompts but {len(params)} SamplingParams.")
    return params


def _progress_bar(visible: bool) -> Progress:
    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[tokens]} tokens"),
        console=Console(stderr=True),
        disable=not visible,
    )
