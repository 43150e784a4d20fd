import logging

from litestar.testing import TestClient

from gridgate.settings import RedisSettings, Settings
from gridgate.web.app import create_app


def test_start_stop_and_token_changes_are_logged_without_the_token(server, caplog):
    admin_token = server.create_token("admin1", admin=True)
    caplog.set_level(logging.INFO, "gridgate")
    with TestClient(create_app(server.cluster.client.settings)) as api:
        api.headers["Authorization"] = f"Bearer {admin_token}"
        token = api.post("/api/tokens", json={"user": "user1"}).json()["token"]
        api.delete(f"/api/tokens/{token}")
    messages = [record.getMessage() for record in caplog.records if record.name.startswith("gridgate")]
    events = [message.partition(":")[0] for message in messages]
    assert events == ["Web server starting", "Token created", "Token revoked", "Web server stopped"]
    assert "user='user1'" in messages[1] and "caller='admin1'" in messages[2]
    assert "gg_" not in "".join(messages)


def test_a_server_error_is_logged_with_its_route_and_without_the_token(tmp_path, caplog):
    settings = Settings(home=tmp_path, redis=RedisSettings(f"unix://{tmp_path}/absent.sock"))
    with TestClient(create_app(settings)) as api:
        assert api.delete("/api/tokens/gg_secret", headers={"Authorization": "Bearer gg_secret"}).status_code == 503
    (message,) = [record.getMessage() for record in caplog.records if record.levelno == logging.ERROR]
    assert "method=DELETE route=/api/tokens/{token_id} status=503" in message
    assert "gg_secret" not in message
