"""Results that are kept between runs. They are filed by the code that measured them, and no other code finds them."""

import hashlib
import json
import subprocess
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent
# The package that Python imports, which need not be the one beside these scripts.
SOURCE = [Path(find_spec(f"latentpilot.{layer}").origin).parent for layer in ("data", "ae", "control", "cli")]


def digest():
    """Of the source, the presets and the benchmarks as they are on the disk, committed or not."""
    found = hashlib.sha256()
    for folder in (*SOURCE, HERE):
        for path in sorted(path for ending in ("py", "pyi", "toml") for path in folder.rglob(f"[!.]*.{ending}")):
            found.update(repr((folder.name, path.relative_to(folder).parts, path.read_bytes())).encode())
    return found.hexdigest()[:12]


CODE = digest()


def folder_for_this_code(out):
    """Its place in `out`, which is printed with the commit."""
    describe = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=SOURCE[0], capture_output=True, text=True)
    (folder := out / f"code-{CODE}").mkdir(parents=True, exist_ok=True)
    print(f"Code {CODE}, commit {describe.stdout.strip() or 'unknown'}. Results are kept in {folder}.", flush=True)
    return folder


def saved(path, measure):
    """The JSON in `path`, which `measure()` gives the first time."""
    if not path.exists():
        _check_unchanged()
        result = measure()
        _check_unchanged()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(result))
    return json.loads(path.read_text())


def _check_unchanged():
    # Every command imports the source anew, so an edit would reach the measurements that follow it.
    if digest() != CODE:
        raise SystemExit(f"The code is no longer {CODE}, with which this benchmark began. Run it again.")
