"""Gets and decodes a request's images and videos, within limits. It knows nothing of models."""


class MediaError(ValueError):
    """An image or a video that cannot be used. The message goes on from its name."""
