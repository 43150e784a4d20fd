from gridgate import Client, Job, Task


def connect_client(server, transport, user, admin=False):
    token = server.create_token(user, admin)
    if transport == "http":
        return Client(server.url, token=token)
    client = Client(server.cluster.url, settings=server.cluster.client.settings)
    client.service = client.service.authenticate(token)
    return client


def build_queued_job(**fields):
    """Return a job that no node can run."""
    task = Task("true", sweep=range(3), env={"TASK": "secret"})
    return Job(tasks=[task], node_groups=["absent"], env={"JOB": "secret"}, **fields)
