import socket
from concurrent.futures import ThreadPoolExecutor

from sapwood.protocol.channel import Channel


def test_one_look_finds_far_more_than_the_socket_holds_but_not_without_end():
    messages = iter([bytes([index]) * 16_661 for index in range(200)])
    ours, theirs = socket.socketpair()
    with ThreadPoolExecutor() as pool, ours, theirs:
        pool.submit(Channel(theirs).send_some, messages)
        channel = Channel(ours)
        found = [channel.receive(bytes)]
        while channel.has_message():
            found.append(channel.receive(bytes))
    assert len(found) == 126
    assert [each[0] for each in (*found, *messages)] == list(range(200))
