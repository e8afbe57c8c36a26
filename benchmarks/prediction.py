"""How many steps it takes to rewrite a file with one change, when the old file is the `prediction`.

    python -m benchmarks.prediction

The engine is real and has no drafter. Its target is a stand-in that writes the new file, which is not in the
prompt. The file is the start of Python's own `bisect` module, in SmolLM2's tokens.
"""

import bisect
import inspect

from benchmarks.stand_ins import StandIn, stand_in_engine
from leadout.engine.config import EngineSettings
from leadout.engine.request import GREEDY, Request
from leadout.policy.admission import Arrival

FILE_TOKENS = 300
PROMPT = [1]


class _Writer(StandIn):
    """A target that writes `text`, whatever it is shown."""

    text: list[int]

    def token(self, seed: int, position: int) -> int:
        return self.text[position]


def steps_to_rewrite(old_file: list[int], new_file: list[int]) -> int:
    """The target's passes for a reply of `new_file`, its prefill included."""
    settings = EngineSettings("target")
    target = _Writer(lambda tokens: 1.0, lambda seconds: None, float)
    target.text = PROMPT + new_file
    engine = stand_in_engine(settings, target, None)
    decision = settings.policy().decide(Arrival(1, len(PROMPT), len(new_file)))
    engine.add(Request(PROMPT, len(new_file), GREEDY, decision=decision, prediction=old_file))
    reply = []
    while engine.scheduler.depth:
        for output in engine.step().values():
            reply += output.tokens
    assert reply == new_file
    return len(target.passes)


def main() -> None:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    old_file = tokenizer.encode(inspect.getsource(bisect))[:FILE_TOKENS]
    new_text = tokenizer.decode(old_file).replace("a.insert(lo, x)", "a[lo:lo] = [x]  # as a slice", 1)
    new_file = tokenizer.encode(new_text)
    assert new_file != old_file
    steps = steps_to_rewrite(old_file, new_file)
    print(f"{len(new_file)} tokens in {steps} steps: {len(new_file) / steps:.1f} tokens a step")


if __name__ == "__main__":
    main()
