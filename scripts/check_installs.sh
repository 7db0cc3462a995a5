#!/usr/bin/env bash
# Install the last commit as a stranger would, outside the checkout. It takes about 20 minutes.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
cd "$(mktemp -d)"
trap 'rm -rf "$PWD"' EXIT
git clone --quiet "$checkout" clone
python3 -m venv tools && tools/bin/pip install --quiet build uv
tools/bin/python -m build --wheel --outdir dist clone >/dev/null
wheel=$(echo dist/*.whl)

without_extras() {
  "$1/bin/python" -c 'import importlib.util as u, sys; sys.exit(bool(u.find_spec("torch")))'
  "$1/bin/druthers" --version
  "$1/bin/druthers" build clone/src/druthers/recipes/bundled/list_task_log.jsonl --out "$1/data" >/dev/null
  "$1/bin/druthers" inspect "$1/data" --out "$1/inspection.html" >/dev/null
  "$1/bin/druthers" evaluate clone/examples/judged.jsonl --out "$1/report.html" --gate | grep SHIP
}

python3 -m venv wheel && wheel/bin/pip install --quiet "$wheel"
without_extras wheel
wheel/bin/pip install --quiet "$wheel[train]"
wheel/bin/druthers demo --out wheel/demo --gate 2>/dev/null | grep SHIP

python3 -m venv git && git/bin/pip install --quiet "druthers[train] @ git+file://localhost$PWD/clone"
git/bin/druthers demo --out git/demo --gate 2>/dev/null | grep SHIP
