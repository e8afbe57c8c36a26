"""Runs the parts that are named, or all of them."""

import argparse
import atexit
import gc
import resource

import uvloop

from benchmarks.pressure import conversations, overload, streams
from benchmarks.pressure.server import tiny_server

_ON_DEFAULT_SERVER = {
    "bursts": overload.bursts,
    "floods": overload.floods,
    "bodies": overload.large_bodies,
    "disconnects": overload.disconnects,
}
_PARTS = [*_ON_DEFAULT_SERVER, "conversations", "streams"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pressure")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of: {', '.join(_PARTS)}")
    parts = parser.parse_args().parts or _PARTS
    for part in set(parts) - set(_PARTS):
        parser.error(f"There is no part {part}. Choose from: {', '.join(_PARTS)}.")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # a burst opens 10,000 sockets

    gc.freeze()  # or a full collection in a client would be timed as the server's pause
    atexit.register(gc.unfreeze)

    measures = [measure for part, measure in _ON_DEFAULT_SERVER.items() if part in parts]
    if measures:
        with tiny_server() as server:
            for measure in measures:
                uvloop.run(measure(server))
    if "conversations" in parts:
        with tiny_server(conversations.NUM_TARGETS) as server:
            uvloop.run(conversations.conversations(server))
    if "streams" in parts:
        with tiny_server(max_num_seqs=streams.NUM_STREAMS) as server:
            uvloop.run(streams.streams(server))


if __name__ == "__main__":
    main()
