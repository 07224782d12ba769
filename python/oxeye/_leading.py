"""Runs a job while a candidate leads. It is here because only Python can cancel a Python job."""

import asyncio
import logging
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from ._errors import Error, LockLostError
from ._native import AsyncElection, AsyncLeadership, Election, Leadership

_T = TypeVar("_T")
_log = logging.getLogger("oxeye")
_LOST = "the lead is lost; campaigning again"


def lead(election: Election, value: str | bytes, job: Callable[[Leadership], _T]) -> _T:
    while True:
        leadership = election.campaign(value)
        try:
            result = job(leadership)
            if leadership.has_lasted():
                return result
        except LockLostError:
            if leadership.has_lasted():
                raise
        finally:
            # A failure to resign must not stand in for the outcome of a job that has run.
            with suppress(Error):
                leadership.__exit__(*sys.exc_info())
        _log.warning(_LOST)


async def lead_async(
    election: AsyncElection, value: str | bytes, job: Callable[[AsyncLeadership], Awaitable[_T]]
) -> _T:
    while True:
        leadership = await election.campaign(value)
        try:
            work = asyncio.ensure_future(job(leadership))
            await _until_lost(work, leadership)
            if leadership.has_lasted():
                return work.result()
            with suppress(asyncio.CancelledError, LockLostError):
                work.result()
        finally:
            with suppress(Error):
                await leadership.__aexit__(*sys.exc_info())
        _log.warning(_LOST)


async def _until_lost(work: "asyncio.Future[Any]", leadership: AsyncLeadership) -> None:
    loss = asyncio.ensure_future(leadership.lost())
    try:
        await asyncio.wait([work, loss], return_when=asyncio.FIRST_COMPLETED)
        # A job that has resigned by itself runs to its end.
        if leadership.has_lasted():
            await asyncio.wait([work])
    finally:
        loss.cancel()
        work.cancel()
        # The job's cleanup is over before it runs again, or somebody else is let in.
        await asyncio.wait([work])
