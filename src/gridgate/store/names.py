"""The names of Celery queues and pub/sub channels. lua/lib/keys.lua names the keys."""

from msgspec import Struct


class Names(Struct, frozen=True):
    prefix: str
    database: int = 0
    """Channels are shared by all databases of a server, so their names include the database number."""

    @property
    def control_queue(self) -> str:
        return f"{self.prefix}.control"

    @property
    def tick_queue(self) -> str:
        return f"{self.prefix}.ticks"

    def get_node_queue(self, node: str) -> str:
        return f"{self.prefix}.node.{node}"

    def get_stage_channel(self, stage: str) -> str:
        return f"{self.prefix}:{self.database}:stage:{stage}"

    def get_node_channel(self, node: str) -> str:
        return f"{self.prefix}:{self.database}:node:{node}"

    def get_job_channel(self, job_id: int | str) -> str:
        return f"{self.prefix}:{self.database}:job:{job_id}"
