import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hostler as hl

pytestmark = pytest.mark.slow


def accuracies(printed):
    return [float(found) for found in re.findall(r"accuracy.*?([\d.]+)%", printed)]


@pytest.fixture
def train_digits():
    pytest.importorskip("sklearn")
    from examples import train_digits

    return train_digits


def test_the_network_reaches_97_percent(train_digits, tmp_path, capsys):
    train_digits.main(["--out", str(tmp_path)])
    assert accuracies(capsys.readouterr().out)[0] >= 97


def test_the_exported_step_trains_in_a_process_without_the_model(train_digits, tmp_path):
    train_digits.main(["--epochs", "0", "--out", str(tmp_path)])
    script = shutil.copy(Path(train_digits.__file__).with_name("resume_training.py"), tmp_path)
    environment = os.environ | {"PYTHONPATH": str(Path(hl.__file__).parent.parent)}
    run = subprocess.run(
        [sys.executable, script, "."], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    before, after = accuracies(run.stdout)
    assert before < 30 and after >= 97
    assert hl.nn.load_weights(tmp_path / "state.safetensors")["optimizer"]["step"] == 300
