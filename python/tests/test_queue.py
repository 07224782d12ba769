"""Work queues, on both faces."""

import pytest
from support import PATIENCE, Connect

import oxeye


def test_a_block_acknowledges_its_job_unless_it_raises(client: oxeye.Client) -> None:
    queue = client.queue("q")
    with pytest.raises(TimeoutError):
        queue.take(timeout=0.05)
    pushed = queue.push("a")
    for exception in (KeyError, KeyboardInterrupt):
        with pytest.raises(exception), queue.take(PATIENCE):
            raise exception
    with queue.take(PATIENCE) as job:
        assert (job.id, job.value, job.attempt, job.is_lost()) == (pushed, b"a", 3, False)
        assert queue.counts() == oxeye.QueueCounts(waiting=0, delayed=0, held=1, dead=0)
    assert queue.is_empty()
    assert queue.take_unless_empty() is None


def test_a_job_that_was_given_back_is_left_alone_by_its_block(client: oxeye.Client) -> None:
    queue = client.queue("q")
    queue.push("a")
    with queue.take() as job:
        job.give_back(delay=600)
    assert queue.counts() == oxeye.QueueCounts(waiting=0, delayed=1, held=0, dead=0)


def test_dead_letters(client: oxeye.Client) -> None:
    queue = client.queue("q", max_attempts=1)
    ids = [queue.push(value) for value in "ab"]
    for _ in ids:
        queue.take().give_back()
    first, second = queue.dead_letters(limit=10)
    assert (first.id, first.value, first.attempts) == (ids[0], b"a", 1)
    assert (queue.requeue(first), queue.discard(second)) == (ids[0], True)
    queue.take().ack()
    assert queue.counts() == oxeye.QueueCounts(0, 0, 0, 0)


def test_a_job_that_was_lost_goes_to_another(
    connect: Connect, proxy: oxeye.Proxy, other: oxeye.Client
) -> None:
    other.queue("q").push("a")
    job = connect(proxy.address, session_timeout=2).queue("q").take()
    with proxy.calls().mute():
        again = other.queue("q").take(PATIENCE)
        assert (again.id, again.attempt, job.is_lost()) == (job.id, 2, True)
    with pytest.raises(oxeye.LockLostError), job:
        pass
    again.ack()
