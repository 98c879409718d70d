import copy

from sapwood.protocol.errors import RequestError


def test_a_request_error_survives_being_rebuilt_as_process_pools_do():
    error = copy.copy(RequestError("top_p", "must be above 0"))
    assert (error.field, str(error)) == ("top_p", "top_p: must be above 0")
