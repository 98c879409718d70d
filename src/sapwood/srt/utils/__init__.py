from sapwood.lang.loading import load_image

__all__ = ["load_image"]
