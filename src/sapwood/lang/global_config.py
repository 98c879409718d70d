from sapwood.global_config import global_config

__all__ = ["global_config"]
