"""Results that the first release began, with its columns and its fingerprint spelt out."""

import csv
import hashlib
import json

from tokenpace import Batch, Settings

COLUMNS = """
index line context text length finished message duration_seconds seed job id created_at session kind target revision
tokenizer runtime prompt token_ids prompt_token_ids settings prompt_tokens cached_tokens completion_tokens forced_tokens
finish_reason error load_s queue_s ttft_s total_s decode_tps prefill_tps token_times_s cold contended batch_size
peak_memory_bytes model_memory_bytes model_disk_bytes machine versions warnings
"""


def test_a_csv_resumes_with_its_own_columns(engine, script, llama, tmp_path):
    facts = [
        f"{llama}@cpu/fp32",
        engine.models.check(str(llama)).revision,
        {"max_tokens": 64, "stop": ["x"], "temperature": 0.5},
        {"chat": False, "system": None, "template": None, "tokenizer": None},
        1,
    ]
    job = "job-" + hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:12]
    path, columns = tmp_path / "o.csv", COLUMNS.split()
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, columns, quoting=csv.QUOTE_ALL)
        writer.writeheader()
        writer.writerow({"index": 0, "context": "a", "text": "Old", "length": 1, "seed": 5, "job": job})
    begun = path.read_bytes()
    path.write_bytes(begun + b'"1","","b","Cut sh')
    settings = Settings(temperature=0.5, stop="x")
    for prompts in (["a", "b"], ["a", "b", "c"]):
        result = engine.batch(
            Batch(target=f"{llama}@cpu", prompts=prompts, output=path, resume=True, settings=settings)
        )
        assert result.resumed == len(prompts) - 1
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = [dict(zip(columns, row, strict=True)) for row in csv.reader(file)][1:]
    assert path.read_bytes().startswith(begun)
    assert [(row["text"], row["job"]) for row in rows] == [("Old", job), (script.reply, job), (script.reply, job)]
    assert rows[2]["warnings"] == "[]"
