import json
import os
import signal
import subprocess
import sys
import threading
import time
import types

import pytest
import tb_prune
from conftest import BUILT_IN


def test_they_give_what_the_program_prints(quick):
    report = tb_prune.prune(BUILT_IN, exclude=["*.0.mlp.*", "*.1.mlp.*"], keep_order=True, **quick)
    assert report == json.loads((quick["output"] / "report.json").read_text())
    assert (len(report["layers"]), report["reorders_channels"]) == (22, False)
    assert tb_prune.verify(quick["output"])["ok"] and not tb_prune.verify(BUILT_IN)["ok"]
    command = [sys.executable, "-m", "tb_prune", "eval", quick["output"], "--text", quick["calibration"]]
    printed = json.loads(subprocess.check_output([*command, "--windows=2", "--json"]))
    assert tb_prune.evaluate(quick["output"], quick["calibration"], windows=2) == printed
    tb_prune.convert(quick["output"], quick["output"] / "../small", format="packed")
    assert tb_prune.generate(quick["output"] / "../small", "-Once", max_tokens=3)["sparse_layers"] > 0
    again = quick | {"output": quick["output"] / "../again", "epochs": 1, "distill_tokens": 512}
    assert tb_prune.recover(quick["output"], teacher=BUILT_IN, **again)["kl"] < report["kl"]


@pytest.mark.parametrize(
    ("settings", "error", "word"),
    [
        ({"sparsity": "5:4"}, tb_prune.UsageError, "0 < N < M"),
        ({"sampels": 4}, tb_prune.UsageError, "--samples"),
        ({"model": "./none"}, tb_prune.ModelError, "no model at"),
        ({"calibration": "none.txt"}, tb_prune.TextError, "none.txt"),
        ({"output": "."}, tb_prune.OutputError, "would replace"),
        ({"device": "cuda:99"}, tb_prune.DeviceError, "--device cpu"),
    ],
)
def test_exceptions_are_typed(quick, settings, error, word):
    with pytest.raises(error, match=word):
        tb_prune.prune(**quick | settings)


def test_another_thread_runs_meanwhile_and_its_ctrl_c_stops_the_job(quick, tmp_path):
    def interrupt():
        while not list(tmp_path.glob(".tb-prune-partial-*/resume.json")):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    # A shell's background job starts with SIGINT ignored, and Python then installs no handler.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        tb_prune.prune(effort="max", minutes=2, **quick)
    assert not quick["output"].exists() and list(tmp_path.glob(".tb-prune-partial-*/resume.json"))


def test_progress_shows_in_a_terminal_and_a_notebook_and_not_in_a_log(quick, capsys, monkeypatch):
    tb_prune.prune(**quick)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    tb_prune.prune(**quick)
    assert "\rpruning" in capsys.readouterr().err

    shown = []

    def display(bundle, **_):
        shown.append(bundle["text/plain"])
        return types.SimpleNamespace(update=display)

    shell, module = types.SimpleNamespace(kernel=None), types.SimpleNamespace(display=display)
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell, display=module))
    tb_prune.prune(**quick)
    assert shown[0].startswith("pruning") and shown[-1] == "" and capsys.readouterr().err == ""


@pytest.mark.parametrize("first", ["torch", "tb_prune"])
def test_it_shares_a_process_with_pytorch(device, first, tmp_path):
    own = {
        "torch": f"import torch; assert torch.ones(9, device='{device}').sum() == 9",
        "tb_prune": f"import tb_prune; tb_prune.prune(output='out', samples=2, effort='fast', device='{device}')",
    }
    private = "import ctypes; assert not hasattr(ctypes.CDLL(tb_prune._native.__file__), 'cuInit')"
    program = "\n".join([own[first], *own.values(), *own.values(), private])
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
