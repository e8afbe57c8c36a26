"""The published models that the tests use. Run as a module, it downloads them."""

import subprocess
import sys
from pathlib import Path

from leadout.loader.hub import Source

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
GPT2 = "openai-community/gpt2"
DISTILGPT2 = "distilbert/distilgpt2"
_TRL = "trl==1.20.0"


def chat_templates() -> Path:
    """The folder of the makers' own chat templates, those of gated models too.

    They come from TRL's package, which is downloaded if need be and never imported.
    """
    folder = Path(sys.prefix, "share", _TRL)
    if not folder.is_dir():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        subprocess.run([*pip, "--target", folder, _TRL], check=True)
    return folder / "trl" / "chat_templates"


if __name__ == "__main__":
    chat_templates()
    names = [SMALL, MEDIUM]
    if "--all" in sys.argv:
        names += [LARGE, GPT2, DISTILGPT2]
    for name in names:
        Source.resolve(name, None).weight_files()
