"""The whole engine in the caller's process, without Ray."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike, fspath
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

from leadout.engine.blueprint import Blueprint
from leadout.engine.engine import Engine
from leadout.engine.reply import Reply, SpeculationReport
from leadout.engine.request import FinishReason, SamplingParams
from leadout.engine.settings import EngineSettings, SpeculativeSettings
from leadout.errors import InvalidRequestError, StartupError
from leadout.policy.admission import Arrival, Outlook, PolicyName

Prompt = str | Sequence[int]


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]
    prompt_token_ids: list[int]
    finish_reason: FinishReason | None
    cached_tokens: int
    speculation: SpeculationReport

    @property
    def outputs(self) -> list["Completion"]:
        """Where vLLM's users look for the text."""
        return [self]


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
                SpeculativeSettings(**_paths_as_text(speculative_config)) if speculative_config else None
            )
            checked = EngineSettings(fspath(model), speculative_config=speculative, **settings)
        except TypeError as error:
            raise StartupError(f"A setting has an unknown name or the wrong type: {error}") from error
        self._policy = checked.policy(policy)
        self._blueprint = Blueprint.draw_up(checked)
        self._tokenizer = self._blueprint.target.tokenizer()
        self._engine = Engine.load(self._blueprint)

    def generate(
        self,
        prompts: str | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        progress: bool = True,
    ) -> list[Completion]:
        """Completes each prompt, given as text or as token ids, in one batch."""
        prompts = [prompts] if isinstance(prompts, str) else prompts
        params = sampling_params or SamplingParams()
        each = [params] * len(prompts) if isinstance(params, SamplingParams) else params
        if len(each) != len(prompts):
            raise InvalidRequestError(f"There are {len(prompts)} prompts but {len(each)} SamplingParams.")
        outlook = self._engine.outlook()
        replies = [self._admit(*pair, len(prompts), outlook) for pair in zip(prompts, each, strict=True)]
        self._run({reply.request.id: reply for reply in replies}, progress)
        return [
            Completion(r.text, r.tokens, r.request.prompt, r.finish_reason, r.reused, r.speculation)
            for r in replies
        ]

    def _admit(self, prompt: Prompt, params: SamplingParams, depth: int, outlook: Outlook | None) -> Reply:
        if not isinstance(prompt, Sequence):
            raise InvalidRequestError("Each prompt must be a string or a list of token ids.", "prompt")
        tokens = self._tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        request = self._blueprint.limits.admit(tokens, params)
        arrival = Arrival(depth, len(tokens), request.max_tokens, params.block_size, outlook)
        request = request.decided(self._policy.decide(arrival))
        return Reply(request, params, self._tokenizer, self._blueprint.method)

    def _run(self, replies: Mapping[str, Reply], show_progress: bool) -> None:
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
                        replies[request_id].add(step)
                        if finished := replies[request_id].finish_reason is not None:
                            self._engine.remove(request_id)
                        tokens += len(step.tokens)
                        bar.update(task, advance=finished, tokens=tokens)
        finally:  # so that the engine is usable after Ctrl-C
            for request_id in replies:
                self._engine.remove(request_id)


def _paths_as_text(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: fspath(value) if isinstance(value, PathLike) else value for key, value in config.items()}
