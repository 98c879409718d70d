"""What the live page asks of a worker's radix tree, and what it is told."""

from msgspec import Struct

from sapwood.protocol.request import Request

QUOTED_TOKENS = 24


class Query(Struct):
    quotes_all: bool = False
    own: Request | None = None  # whatever shares this one's namespace is quoted in any case
    followed: Request | None = None
    num_cached: int = 0  # of `followed`, when it arrived, whether or not they could be resumed
    trunks: list[Request] | None = None  # if given, only these ones' namespaces are shown


class Branch(Struct):
    id: str  # lasts while its first token stays cached
    parent: int | None  # its place in the list, which is an earlier one
    start: int
    num_tokens: int
    num_running: int  # the requests that hold its first token
    num_followed: int  # how many of its tokens the followed prompt has
    quote: list[int] | None  # its first tokens. Those of a span are negative.
    num_left_out: int = 0  # of its children
    resume_points: list[int] = []  # the positions of the last few


class View(Struct):
    branches: list[Branch]
    num_left_out: int  # of the branches that have no parent
    # The other tokens that follow what the followed prompt found cached, and one's sequel.
    num_rivals: int
    rival: list[int] | None
    spent_s: float
