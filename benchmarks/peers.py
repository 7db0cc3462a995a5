"""The bare rules on a lab-layout log, in DuckDB and in Polars: `python peers.py NAME LOG OUT`.

Both are given the schema, use every core, and may write rows in any order.
"""

import sys
from pathlib import Path

from synthetic import DIMENSIONS

MIN_SCORE, MIN_DELTA = 8, 0.5 - 1e-9
REQUEST = "Revise your answer to improve its "


def with_duckdb(log: str, out: str) -> None:
    import duckdb

    dimensions = ", ".join(f"{name} INT" for name in DIMENSIONS)
    ranked = ", ".join(f"{{v: wiggum_scores.r1.{n}, i: {i}, n: '{n}'}}" for i, n in enumerate(DIMENSIONS))
    duckdb.sql(f"""
        SET preserve_insertion_order = false;
        CREATE TABLE runs AS
        SELECT task, task_type, final, final_score AS score, wiggum_r1_score AS first_score,
               coalesce(output_r2, output_r1) AS answer, if(output_r2 IS NULL, NULL, output_r1) AS draft,
               array_to_string([d.n FOR d IN list_sort([{ranked}])[1:2]], ' and ') AS weakest
        FROM read_ndjson('{log}', columns = {{
            task: 'TEXT', task_type: 'TEXT', final: 'TEXT', final_score: 'DOUBLE', wiggum_r1_score: 'DOUBLE',
            output_r1: 'TEXT', output_r2: 'TEXT', wiggum_scores: 'STRUCT(r1 STRUCT({dimensions}))'}})""")
    queries = {
        "sft": f"""SELECT task AS prompt, answer AS completion FROM runs
                   WHERE final = 'PASS' AND score >= {MIN_SCORE}""",
        "kto": f"""SELECT task AS prompt, answer AS completion,
                          final = 'PASS' AND score >= {MIN_SCORE} AS label FROM runs""",
        "reward": "SELECT task AS prompt, answer AS completion, score FROM runs",
        "trajectory": f"""SELECT task, [{{role: 'assistant', content: draft}},
                                        {{role: 'user', content: '{REQUEST}' || weakest || '.'}},
                                        {{role: 'assistant', content: answer}}] AS turns, score AS final_score
                          FROM runs WHERE draft IS NOT NULL""",
        "dpo": f"""SELECT a.task AS prompt, a.answer AS chosen, b.answer AS rejected,
                          round(a.score - b.score, 9) AS score_delta, 'crossrun' AS source, a.task_type
                   FROM runs a JOIN runs b ON a.task = b.task AND a.score - b.score >= {MIN_DELTA}
                   UNION ALL
                   SELECT task, if(score > first_score, answer, draft),
                          if(score > first_score, draft, answer),
                          round(abs(score - first_score), 9), 'revision', task_type
                   FROM runs WHERE draft IS NOT NULL AND abs(score - first_score) >= {MIN_DELTA}""",
    }
    for name, query in queries.items():
        duckdb.sql(f"COPY ({query}) TO '{out}/{name}.jsonl' (FORMAT json)")


def with_polars(log: str, out: str) -> None:
    import polars as pl
    from polars import col, lit

    schema = dict.fromkeys(("task", "task_type", "final", "output_r1", "output_r2"), pl.String)
    schema |= {"final_score": pl.Float64, "wiggum_r1_score": pl.Float64}
    schema["wiggum_scores"] = pl.Struct({"r1": pl.Struct(dict.fromkeys(DIMENSIONS, pl.Int32))})
    first = col("wiggum_scores").struct["r1"].struct
    order = pl.concat_list(first[name] * 10 + i for i, name in enumerate(DIMENSIONS)).list.sort()
    weakest = [(order.list.get(n) % 10).replace_strict(dict(enumerate(DIMENSIONS))) for n in (0, 1)]
    runs = (
        pl.scan_ndjson(log, schema=schema)
        .select(
            "task_type",
            "final",
            prompt="task",
            score="final_score",
            gain=col("final_score") - col("wiggum_r1_score"),
            completion=pl.coalesce("output_r2", "output_r1"),
            draft=pl.when(col("output_r2").is_not_null()).then("output_r1"),
            request=pl.format(REQUEST + "{} and {}.", *weakest),
        )
        .collect(engine="streaming")
        .lazy()
    )
    revised, improved = runs.filter(col("draft").is_not_null()), col("gain") > 0
    crossrun = (
        runs.join(runs.select("prompt", rejected="completion", worse="score"), on="prompt")
        .filter(col("score") - col("worse") >= MIN_DELTA)
        .select(
            "prompt",
            col("completion").alias("chosen"),
            "rejected",
            (col("score") - col("worse")).round(9).alias("score_delta"),
            lit("crossrun").alias("source"),
            "task_type",
        )
    )
    revision = revised.filter(col("gain").abs() >= MIN_DELTA).select(
        "prompt",
        pl.when(improved).then("completion").otherwise("draft").alias("chosen"),
        pl.when(improved).then("draft").otherwise("completion").alias("rejected"),
        col("gain").abs().round(9).alias("score_delta"),
        lit("revision").alias("source"),
        "task_type",
    )
    turns = [("assistant", "draft"), ("user", "request"), ("assistant", "completion")]
    tables = {
        "sft": runs.filter(col("final") == "PASS", col("score") >= MIN_SCORE).select("prompt", "completion"),
        "kto": runs.select(
            "prompt", "completion", label=(col("final") == "PASS") & (col("score") >= MIN_SCORE)
        ),
        "reward": runs.select("prompt", "completion", "score"),
        "trajectory": revised.select(
            task="prompt",
            turns=pl.concat_list(pl.struct(role=lit(role), content=text) for role, text in turns),
            final_score="score",
        ),
        "dpo": pl.concat([crossrun, revision]),
    }
    for name, table in tables.items():
        table.sink_ndjson(f"{out}/{name}.jsonl", maintain_order=False)


if __name__ == "__main__":
    peer, log, out = sys.argv[1:]
    Path(out).mkdir(exist_ok=True)
    {"duckdb": with_duckdb, "polars": with_polars}[peer](log, out)
