from pathlib import Path

from sapwood.cli.flags_page import flags_page
from sapwood.srt.server_args import ServerArgs, prepare_server_args

MANUAL = Path(__file__).parents[2] / "docs" / "flags.md"


def test_the_model_may_be_positional():
    expected = ServerArgs(model_path="m", port=1)
    assert prepare_server_args(["m", "--port", "1"]) == expected
    assert prepare_server_args(["--model-path", "m", "--port", "1"]) == expected


def test_the_manual_is_current():
    is_current = MANUAL.read_text() == flags_page()
    assert is_current, "run: python -m sapwood.cli.flags_page > docs/flags.md"
