import logging

from sapwood.engine.replicas import throughput
from sapwood.protocol.messages import Load


def test_lines_come_only_while_there_is_work_and_leave_out_idle_time(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "sapwood")
    now_s = 0
    monkeypatch.setattr(throughput.time, "monotonic", lambda: now_s)
    log, num_steps = throughput.ThroughputLog(min_steps=40), 0
    for is_busy in [False] * 33 + [True] * 10 + [False] * 20:
        now_s += 1
        num_steps += 20 * is_busy
        log.look(Load(2 * is_busy, 3 * is_busy, 100, 300, 600, num_steps), 2 * num_steps)
    line = "40.0 tokens/s, 2 running, 3 waiting, KV 10% in use and 30% cached"
    assert caplog.messages == [line, line]
