import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_an_sdist_builds_a_wheel_that_works_in_a_clean_environment(tmp_path):
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in ("PYTHONPATH", "CMAKE_PREFIX_PATH")
    }
    # The development environment's compiler would find headers that a user does not have.
    folders = environment["PATH"].split(os.pathsep)
    ours = os.environ["TOKEN_XRAY_PREFIX"]
    environment["PATH"] = os.pathsep.join(f for f in folders if not f.startswith(ours))

    def run(*command, check=True):
        return subprocess.run(
            command, cwd=tmp_path, env=environment, check=check, stdout=subprocess.PIPE, text=True
        ).stdout

    run(sys.executable, "-m", "venv", "clean")
    python = tmp_path / "clean/bin/python"
    run(python, "-m", "pip", "install", "build")
    run(python, "-m", "build", "--sdist", "--outdir", tmp_path, ROOT)
    # Without optimisation it compiles in half the time.
    unoptimised = "--config-settings=cmake.define.CMAKE_CXX_FLAGS_RELEASE=-O0"
    run(python, "-m", "pip", "install", "--no-cache-dir", unoptimised, *tmp_path.glob("*.tar.gz"))

    program = "from token_xray import intended; print(intended.sequence_mean([2, 4])[0])"
    assert run(python, "-c", program) == "[2.0]\n"
    assert "torch is not installed" in run(python, "-m", "token_xray", "report", check=False)
    (module,) = tmp_path.glob("clean/lib/python3.*/site-packages/token_xray/_core*.so")
    assert "torch" not in run("ldd", module)
