"""One pub/sub connection for many asyncio tasks."""

import asyncio
import os

import redis

from gridgate.store.shared_subscription import SharedSubscription


def test_notification_reaches_every_listener_of_its_channel_and_no_other(redis_url):
    channel, other_channel = os.urandom(8).hex(), os.urandom(8).hex()

    async def listen_and_publish():
        subscription = SharedSubscription(redis_url)
        task = asyncio.create_task(subscription.run())
        with (
            subscription.listen(channel) as first,
            subscription.listen(channel) as second,
            subscription.listen(other_channel) as other,
        ):
            for event in (first, second, other):
                await event.wait()  # Redis has confirmed the subscription.
                event.clear()
            assert redis.Redis.from_url(redis_url).publish(channel, "") == 1
            await first.wait()
            assert (second.is_set(), other.is_set()) == (True, False)
        task.cancel()

    asyncio.run(asyncio.wait_for(listen_and_publish(), 30))
