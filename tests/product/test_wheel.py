import os
import subprocess
import sys
import zipfile

from tests.conftest import ROOT


def test_the_wheel_runs_the_main_job_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    needs = next(tmp_path.glob("site/*.dist-info/METADATA")).read_text().splitlines()
    assert not [line for line in needs if line.startswith("Requires-Dist: torch") and "extra" not in line]
    code = (
        "import mixprep; assert '/site/' in mixprep.__file__; mixprep.init('.')\n"
        "mixprep.mix('mixture.yaml', 'prepared'); mixprep.visualize('prepared'); mixprep.verify('prepared')"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "prepared/visuals/token_len.png").is_file()
