import importlib
import signal
import sys
import time

import pytest

from sapwood.server.interrupts import interrupting


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_waits_for_an_import_to_end(tmp_path, monkeypatch, request, number):
    name = f"signalling_{number.name}"
    (tmp_path / f"{name}.py").write_text(f"import signal\nsignal.raise_signal({number:d})\nend = 1")
    monkeypatch.syspath_prepend(tmp_path)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    usual = signal.getsignal(number)
    with pytest.raises(KeyboardInterrupt), interrupting():
        importlib.import_module(name)
        time.sleep(30)
    assert sys.modules.pop(name).end == 1
    assert signal.getsignal(number) is usual
