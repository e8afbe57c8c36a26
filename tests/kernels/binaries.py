"""Compiles recorded launches for sm_90, and reads registers, spills and instructions from the machine code.

Triton must not be interpreting in the process that calls this.
"""

import re
import subprocess
from tempfile import NamedTemporaryFile
from types import SimpleNamespace
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", re.MULTILINE)
_BRANCH = re.compile(r"\bBRA\b.*0x([0-9a-f]+)")
_BINARIES = {}  # by hash


class Binary(NamedTuple):
    """What the compiler made of one launch."""

    name: str
    hash: str
    registers: int  # of a thread
    spilled_bytes: int  # of a thread
    shared_bytes: int
    cubin: bytes
    gpu_ir: str  # Triton's IR with layouts and pipelines

    def instructions(self):
        """Return the machine code, as {address: instruction}."""
        listing = _cuobjdump("--dump-sass", self.cubin)
        return {int(address, 16): text for address, text in _INSTRUCTION.findall(listing)}

    def innermost_loop(self, containing):
        """Return the instructions of the shortest loop that has one with the text `containing`."""
        instructions = self.instructions()
        loops = []
        for end, instruction in instructions.items():
            branch = _BRANCH.search(instruction)
            if branch:
                start = int(branch[1], 16)
                loops.append([text for address, text in instructions.items() if start <= address <= end])
        return min((loop for loop in loops if any(containing in text for text in loop)), key=len)


def compile_launch(launch):
    """Compile a launch that a `RecordingGpu` has recorded."""
    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 90,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        )
    )
    compiled = launch.kernel.run(*launch.args, grid=launch.grid, warmup=True, **launch.kwargs)
    if compiled.hash not in _BINARIES:
        cubin = compiled.asm["cubin"]
        usage = re.search(r"REG:(\d+) STACK:(\d+)", _cuobjdump("--dump-resource-usage", cubin))
        _BINARIES[compiled.hash] = Binary(
            name=launch.name,
            hash=compiled.hash,
            registers=int(usage[1]),
            spilled_bytes=int(usage[2]),  # no kernel has a stack for any other reason
            shared_bytes=compiled.metadata.shared,
            cubin=cubin,
            gpu_ir=compiled.asm["ttgir"],
        )
    return _BINARIES[compiled.hash]


def _cuobjdump(option, cubin):
    """Run the cuobjdump that comes with Triton, and return what it prints."""
    with NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
