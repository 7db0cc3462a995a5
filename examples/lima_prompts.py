"""Write lima.jsonl: the single-turn instructions of LIMA (Zhou et al. 2023; CC BY-NC-SA).

Accept its terms at https://huggingface.co/datasets/GAIR/lima, and run `hf auth login` first.
"""

import json
from pathlib import Path

from huggingface_hub import hf_hub_download

if __name__ == "__main__":
    lines = Path(hf_hub_download("GAIR/lima", "train.jsonl", repo_type="dataset")).read_bytes().splitlines()
    conversations = (json.loads(line)["conversations"] for line in lines)
    rows = (json.dumps({"prompt": turns[0]}) + "\n" for turns in conversations if len(turns) == 2)
    Path(__file__).with_name("lima.jsonl").write_text("".join(rows))
