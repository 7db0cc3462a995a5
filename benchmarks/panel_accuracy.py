"""The accuracy of panels fitted on 50 random labels, on the other rows.

    python benchmarks/panel_accuracy.py PAIRS

PAIRS holds LLMBar (https://github.com/princeton-nlp/LLMBar) and its MT-Bench pairs as rows for
`druthers audit`, each with its `subset` and its judges' recorded verdicts.
"""

import json
import random
import sys
from pathlib import Path
from statistics import fmean, stdev

import druthers

LABELS, DRAWS = 50, 100

if __name__ == "__main__":
    everything = [json.loads(line) for line in Path(sys.argv[1]).read_bytes().splitlines()]
    for name, judges in (("LLMBar", "*/Vanilla"), ("LLMBar", "*"), ("mtbench", "*")):
        rows = [row for row in everything if (row["subset"] == "mtbench") == (name == "mtbench")]
        whole, fitted = druthers.audit(rows, judge=judges), []
        for seed in range(1000, 1000 + (DRAWS if len(whole.judges) < 10 else DRAWS // 10)):
            order = random.Random(seed).sample(rows, len(rows))
            fitted.append(druthers.audit(order[LABELS:], fit=order[:LABELS], judge=judges).panel.accuracy)
        best, found = next(iter(whole.judges.items()))
        print(
            f"{name}, {len(whole.judges)} judges: best {found.accuracy:.1%} ({best}), "
            f"equal vote {whole.equal_vote.accuracy:.1%}, no labels {whole.without_labels.accuracy:.1%}, "
            f"fitted {fmean(fitted):.1%} (deviation {stdev(fitted):.1%} over {len(fitted)} draws)"
        )
