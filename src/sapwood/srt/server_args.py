from sapwood.cli.flags import settings_from_argv as prepare_server_args
from sapwood.protocol.settings import ServerArgs

__all__ = ["ServerArgs", "prepare_server_args"]
