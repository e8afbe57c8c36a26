"""Holds the counts of `counts.py`, which stand in for timings where there is no GPU."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

pytest.importorskip("triton")

from tests.kernels import counts


def test_what_the_reference_target_launches():
    found = counts.launch_counts(counts.ReferenceTarget())
    assert found["launches in a target pass"] <= 700
    assert found["of them, torch's own"] == {"aten.index": 1, "aten.zeros_like": 1, "aten.add": 5}
    assert found["bytes of block scales"] <= 12e6
    assert found["fewest programs of an FP8 product at 128 tokens"] >= 132
    assert found["programs with work in decode attention at 32k"] >= 128
    # The two launches that sweep the vocabulary.
    assert found["programs of each sampling launch"]["_group_peaks_kernel"] >= 132
    assert found["programs of each sampling launch"]["_chunk_argmax_kernel"] >= 132


@pytest.mark.slow
def test_what_the_reference_target_compiles_to(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        found = pool.submit(counts.binary_counts).result()
    assert found["bytes spilled"] == []
    # Later versions add up a thread's elements as a tree, in which only half the products can be fused.
    has_chained_sums = found["Triton"].startswith(("3.6.", "3.7."))
    assert found["DeltaNet's instructions a token"] <= (400 if has_chained_sums else 450)
    assert found["DeltaNet's multiply-adds outside that loop"] == 0
    assert found["loads in flight while attention multiplies"] >= 2
