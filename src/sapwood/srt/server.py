from sapwood.server.launch import launch_server

__all__ = ["launch_server"]
