import pytest

from leadout.errors import LeadoutError
from leadout.tools.simulate.trace import TraceRequest, generate_trace, read_trace

HEADER = "time,prompt_tokens,reply_tokens\n"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (HEADER + "12.5,30.0,4\n10,1,2\n", "utf-8"),
        ('Reply Tokens;id;Time;prompt-tokens\r\n\r\n"2";caf\xe9; 0;1\r\n4;b;2.5;30;\r\n;;;', "cp1252"),
        (
            HEADER.replace(",", "\t") + "2025-03-01 09:30:00\t1\t2\n2025-03-01T10:30:02.5+01:00\t30\t4",
            "utf-16",
        ),
    ],
)
def test_a_trace_is_read_however_it_was_saved(tmp_path, text, encoding):
    path = tmp_path / "trace.csv"
    path.write_bytes(text.encode(encoding))
    assert read_trace(path) == [(0, 1, 2), (2.5, 30, 4)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (HEADER, "no requests"),
        ("0,1,2", "line 1: the first line must name"),
        (HEADER + "0,1,2\n0,1,024,2", "line 3: 4 values"),
        (HEADER + "0,1.000,2", "whole number from 1, not '1.000'"),
        (HEADER + "0,1", "whole number from 1, not ''"),
        (HEADER + "01/02/2025,1,2", "time must be"),
        (HEADER + "1740821400000,1,2", "time must be"),
        (HEADER + "0,1,2\n1740821400,1,2", "spans 20148 days"),
    ],
)
def test_a_doubtful_trace_is_refused(tmp_path, text, cause):
    path = tmp_path / "trace.csv"
    path.write_text(text)
    with pytest.raises(LeadoutError, match=cause):
        read_trace(path)


def test_a_shape_has_the_rate_and_the_lengths_asked_for():
    times, prompts, replies = zip(
        *generate_trace("daily", 10, 2000, TraceRequest(0, 300, 50), 10_000, 0), strict=True
    )
    assert sum(900 <= time < 1100 for time in times) == pytest.approx(2000, rel=0.1)
    assert sum(time < 100 or time >= 1900 for time in times) == pytest.approx(215, rel=0.2)
    assert (sum(prompts) / len(times), sum(replies) / len(times)) == pytest.approx((300, 50), rel=0.02)
