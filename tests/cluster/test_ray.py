"""Ray, for real. It runs in namespaces of its own, with only loopback, and ends with them."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.checkpoints import tiny_checkpoint
from tests.server.running import environment
from tests.tiers.remote import key_value_server

cluster = pytest.importorskip("sapwood.cluster")

ROOT = Path(__file__).parents[2]
UNSHARE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
UNSHARE += ["--map-root-user"] * (os.geteuid() != 0)
ISOLATED = [*UNSHARE, "sh", "-c", 'ip link set lo up && "$@"', "sh"]


@pytest.fixture(scope="module")
def model(tmp_path_factory, smollm):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"), tokenizer_from=smollm)


def run_isolated(*arguments):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs unshare, ip and the right to make namespaces")
    with tempfile.TemporaryDirectory() as home:  # short, since sockets' paths lie within it
        # Without this file Ray asks the clouds' metadata addresses where it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        settings = {
            **dict.fromkeys(["HOME", "RAY_TMPDIR"], home),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # so it takes loopback, and seeks no route
            **{f"RAY_SERVE_PROXY_{each}_CHECK_TIMEOUT_S": "120" for each in ("READY", "HEALTH")},
            "HF_HUB_OFFLINE": "1",
        }
        inherited = {k: v for k, v in environment().items() if not k.lower().endswith("_proxy")}
        command = [*ISOLATED, sys.executable, *map(str, arguments)]
        subprocess.run(command, env=inherited | settings, cwd=ROOT, timeout=580, check=True)


def test_two_replicas_stream_keep_conversations_and_outlive_a_kill(model):
    run_isolated("-m", "tests.cluster.scenario", model)


@pytest.mark.long
def test_two_replicas_share_prefixes_through_valkey(model):
    with key_value_server() as remote:
        run_isolated("-m", "tests.cluster.scenario", model, remote.url)


def test_the_example_on_ray_data(model, capfd):
    run_isolated("examples/ray_data.py", model)
    lines = capfd.readouterr().out.splitlines()
    written = [line for line in lines if line[1:].startswith("The wood of the ")]
    assert len(written) == 8 and all(len(line) > 60 for line in written)


@pytest.mark.parametrize("name", ["port", "enable_metrics", "dp_size", "tp_sise"])
def test_a_setting_that_cannot_hold_is_named(name):
    with pytest.raises(ValueError, match=f"^{name}: "):
        cluster.build({"model_path": "unread", name: "true"})
