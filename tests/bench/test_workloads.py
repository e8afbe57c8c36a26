import json

from leadout.tools.bench.workloads import built_in, from_file


def test_each_category_is_sampled_into_its_own_workload(tmp_path):
    records = [{"category": "qa" if i else "rag", "turns": [f"q{i}", "more"]} for i in range(30)]
    path = tmp_path / "questions.jsonl"
    path.write_text("\n".join(map(json.dumps, records)))
    workloads = from_file(path, sample=3, seed=1)
    sizes = [(workload.name, len(workload.bodies), workload.min_requests) for workload in workloads]
    assert sizes == [("rag", 1, 1), ("qa", 3, 3)]
    assert workloads == from_file(path, sample=3, seed=1) != from_file(path, sample=3, seed=2)


def test_a_mix_takes_the_kinds_in_turn_and_32_streams_all_differ():
    mix = built_in("mix")
    assert mix.take(5, 1) == [
        built_in(kind).bodies[1] for kind in ("code", "math", "chat", "prose", "editing")
    ]
    assert all(len({json.dumps(body) for body in mix.take(32, repeat)}) == 32 for repeat in range(3))
