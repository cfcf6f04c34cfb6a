"""tools/develop/architectures/sweep.py, on one architecture of each kind."""

import subprocess
import sys
from pathlib import Path

SWEEP = Path(__file__).parents[2] / "tools/develop/architectures/sweep.py"


def test_findings_are_confirmed_and_the_unread_are_listed(tmp_path):
    out = tmp_path / "table.md"
    names = ["llama", "gpt2", "mamba", "bert", "musicgen"]
    subprocess.run([sys.executable, SWEEP, out, "--only", *names], check=True)
    page = out.read_text()
    assert "## Both checks pass\n\nllama\n" in page
    # The Trainer divides by 56 labels, of which 48 are targets.
    assert f"| gpt2 | `count-before-shift` | length ×{48 / 56:.3f}, cosine 1.000 | pass |" in page
    assert "| `state-crosses-documents` | logits move by" in page
    assert "| bert | weights | cannot be probed" in page
    assert "| musicgen | both | cannot be shrunk" in page
    assert "transformers 5." in page
